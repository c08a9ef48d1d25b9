"""Tilewright compiles PyTorch functions and modules into files of native kernels."""

from tilewright.api import compile
from tilewright_runtime import (
    ArgumentError,
    CompileError,
    Error,
    LoadError,
    Program,
    RunError,
    UsageError,
    load,
)

__all__ = [
    "ArgumentError",
    "CompileError",
    "Error",
    "LoadError",
    "Program",
    "RunError",
    "UsageError",
    "compile",
    "load",
]
