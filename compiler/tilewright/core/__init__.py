"""What every stage works with: the unit with its weights, the options, passes and errors."""
