"""Records what calls really do: IREE's profile of each device, and our own copies around it."""
