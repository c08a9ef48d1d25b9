"""The autotuner: it searches for faster schedules on this machine, and logs what it measures."""
