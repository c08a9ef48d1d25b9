"""Finding a GPU that suits a program, and moving tensors to and from it."""
