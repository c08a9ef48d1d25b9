"""The `dispatch` stage: each group of operations that one kernel will run becomes a function."""
