"""`hf:` sources: causal language models from `transformers`, with their tokenizers."""
