"""The `kernels` stage: vector code for every dispatch function, on every CPU."""
