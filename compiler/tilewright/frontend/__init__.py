"""The `import` stage: from PyTorch or MLIR text to a module, a signature and weights."""
