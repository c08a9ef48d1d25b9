"""The `link` stage: IREE compiles the other operations, runs LLVM and writes the .vmfb."""
