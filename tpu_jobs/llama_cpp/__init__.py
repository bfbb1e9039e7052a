"""Models as llama.cpp and Ollama load them."""
