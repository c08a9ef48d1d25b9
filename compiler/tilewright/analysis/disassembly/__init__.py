"""Reading the machine code in a compiled program."""
