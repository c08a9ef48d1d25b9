"""Our GPU kernels, in the gpu and vector dialects. One text serves CUDA, HIP and Vulkan."""
