"""Readers of the machine code in a compiled program."""
