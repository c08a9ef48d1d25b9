"""The ways to run a program: as native code on the CPU or on CUDA, or through IREE."""
