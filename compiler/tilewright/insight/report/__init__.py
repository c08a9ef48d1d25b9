"""One page that links a profile, the memory, the source, the IR and the assembly."""
