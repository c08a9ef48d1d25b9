"""Searches for faster schedules on this machine, and applies what a log has of them."""
