"""Generates a kernel from a dispatch function."""
