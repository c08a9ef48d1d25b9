"""The loop scheduler: fused operations as expressions, their loop nests, and what those cost."""
