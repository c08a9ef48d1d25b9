"""Records what calls really do: their launches, copies and allocations."""
