"""What the kernels for CPUs and for GPUs share."""
