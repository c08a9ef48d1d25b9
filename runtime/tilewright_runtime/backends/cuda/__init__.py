"""Runs a program that is all on a CUDA device, by its native host code and NVIDIA's driver."""
