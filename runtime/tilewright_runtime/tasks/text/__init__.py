"""Decodes text with a language model: requests, their scheduler, and how tokens are chosen."""
