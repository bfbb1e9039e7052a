"""The Llama-architecture decoder, and how it is spread over devices."""
