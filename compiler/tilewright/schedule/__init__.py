"""Schedules, which say how a kernel is blocked, and the heuristics that choose them."""
