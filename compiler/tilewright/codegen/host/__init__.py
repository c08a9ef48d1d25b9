"""A program's host code: the checks, the sizes, the buffers and the order of the dispatches."""
