"""Generates text with a compiled language model. Needs neither PyTorch nor `transformers`."""
