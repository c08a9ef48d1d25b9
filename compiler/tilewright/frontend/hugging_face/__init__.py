"""`hf:` sources: checkpoints of `transformers`, imported for their tasks."""
