"""What a call will cost in arithmetic and in memory, as formulas over the arguments' sizes."""
