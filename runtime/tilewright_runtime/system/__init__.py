"""What the runtime asks of the operating system: CPUs, threads, memory, locks and files."""
