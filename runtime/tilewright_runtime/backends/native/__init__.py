"""Runs a program for the CPU through the native code that its file carries."""
