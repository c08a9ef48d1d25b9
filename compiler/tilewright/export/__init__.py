"""Turns a compiled program into a C library that needs neither Python nor IREE."""
