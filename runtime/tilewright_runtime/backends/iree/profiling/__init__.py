"""Reads the commands of a traced call from IREE's own profile of each device."""
