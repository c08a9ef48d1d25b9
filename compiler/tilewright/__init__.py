"""Tilewright compiles PyTorch functions and modules into files of native kernels."""

# `fingerprint` is imported here so that it records the source files as this process loads them.
from tilewright.api import compile
from tilewright.core.errors import FallbackWarning, PrecisionWarning
from tilewright.dynamo import fingerprint  # noqa: F401
from tilewright.frontend.custom_operators import register_decomposition
from tilewright.frontend.entries import Entry
from tilewright.schedule.tuning_choices import TuningWarning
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
    Segment,
    Trace,
    Transcription,
    TruncationWarning,
    UsageError,
    embed,
    generate,
    generate_many,
    load,
    trace,
    transcribe,
)

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceTensor",
    "Entry",
    "Error",
    "FallbackWarning",
    "Generation",
    "GenerationWarning",
    "LoadError",
    "PrecisionWarning",
    "Program",
    "RunError",
    "Segment",
    "Trace",
    "Transcription",
    "TruncationWarning",
    "Tuning",
    "TuningWarning",
    "UsageError",
    "compile",
    "embed",
    "generate",
    "generate_many",
    "load",
    "register_decomposition",
    "trace",
    "transcribe",
    "tune",
]
