"""The math library: eager PyTorch's scalar functions, emitted as `arith` and `math` operations."""
