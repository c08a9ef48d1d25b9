"""What every stage works with: the unit, its options and weights, passes, and child processes."""
