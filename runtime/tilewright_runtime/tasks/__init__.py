"""The loops around a compiled program that do a whole job, such as generating text."""
