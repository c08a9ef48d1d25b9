"""What several stages ask of the IR, and of a finished program."""
