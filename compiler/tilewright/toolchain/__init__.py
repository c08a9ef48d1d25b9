"""Drives IREE's tools and LLVM, and asks them about targets."""
