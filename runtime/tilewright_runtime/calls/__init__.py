"""The Python around a call: its lock, its effects, and PyTorch's autograd and tracers."""
