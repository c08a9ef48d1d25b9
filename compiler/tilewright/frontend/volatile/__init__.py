"""Keeps values that differ in every call, such as the time, from being frozen in a program."""
