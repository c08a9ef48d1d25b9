"""Eager PyTorch's functions of one element, in MLIR's arithmetic."""
