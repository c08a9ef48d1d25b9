"""What surrounds a call in Python: its lock, its effects, and PyTorch's autograd and tracers."""
