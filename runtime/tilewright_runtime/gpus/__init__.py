"""Finds a GPU that suits a program, and moves tensors to and from it."""
