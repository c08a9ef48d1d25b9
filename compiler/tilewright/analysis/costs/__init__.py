"""Counts a call's arithmetic and memory, as formulas over the arguments' sizes."""
