"""The `simplify` stage: each operation takes its operands as they lie in memory."""
