"""Tilewright compiles PyTorch functions and modules into files of native kernels."""

# It notes the state of the source files as they are imported.
from tilewright import fingerprint  # noqa: F401
from tilewright.api import compile, tune
from tilewright.errors import FallbackWarning
from tilewright.tuning.choices import TuningWarning
from tilewright.tuning.summary import Tuning
from tilewright_runtime import (
    ArgumentError,
    CompileError,
    DeviceTensor,
    Error,
    Generation,
    GenerationWarning,
    LoadError,
    Program,
    RunError,
    Trace,
    UsageError,
    generate,
    load,
    trace,
)

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceTensor",
    "Error",
    "FallbackWarning",
    "Generation",
    "GenerationWarning",
    "LoadError",
    "Program",
    "RunError",
    "Trace",
    "Tuning",
    "TuningWarning",
    "UsageError",
    "compile",
    "generate",
    "load",
    "trace",
    "tune",
]
