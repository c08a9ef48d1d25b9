"""Tilewright compiles PyTorch functions and modules into files of native kernels."""

# It notes the state of the source files as they are imported.
from tilewright.api import compile
from tilewright.core.errors import FallbackWarning, PrecisionWarning
from tilewright.core.tuning_choices import TuningWarning
from tilewright.dynamo import fingerprint  # noqa: F401
from tilewright.tuning.api import tune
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
    "PrecisionWarning",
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
