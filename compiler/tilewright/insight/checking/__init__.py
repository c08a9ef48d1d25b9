"""Compares a compiled model with eager PyTorch, and looks for the cause of a difference."""
