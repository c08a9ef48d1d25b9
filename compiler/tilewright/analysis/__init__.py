"""Read-only queries about the IR and about finished programs, which several stages share."""
