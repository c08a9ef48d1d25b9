"""The code that serves every program: the arena, the thread pool, and calls from Python or C."""
