"""The runtime's dealings with the operating system: CPUs, threads, memory, locks and files."""
