"""SentencePiece, Hugging Face and tiktoken tokenizers behind one class, and SentencePiece training."""
