"""The `kernels` stage: one generator of vector code for every contraction and CPU."""
