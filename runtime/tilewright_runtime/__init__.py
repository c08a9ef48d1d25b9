"""Loads and runs programs that Tilewright compiled. Needs neither PyTorch nor the compiler."""

from tilewright_runtime.errors import (
    ArgumentError,
    CompileError,
    Error,
    LoadError,
    RunError,
    UsageError,
)
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.program import Program, load
from tilewright_runtime.tasks.common import TruncationWarning
from tilewright_runtime.tasks.embed import embed
from tilewright_runtime.tasks.generate import Generation, generate
from tilewright_runtime.tasks.generate_many import generate_many
from tilewright_runtime.tasks.speech.passages import Segment
from tilewright_runtime.tasks.text.settings import GenerationWarning
from tilewright_runtime.tasks.transcribe import Transcription, transcribe
from tilewright_runtime.tensors import aligned_empty
from tilewright_runtime.tracing.events import Trace
from tilewright_runtime.tracing.recording import trace

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceTensor",
    "Error",
    "Generation",
    "GenerationWarning",
    "LoadError",
    "Program",
    "RunError",
    "Segment",
    "Trace",
    "Transcription",
    "TruncationWarning",
    "UsageError",
    "aligned_empty",
    "embed",
    "generate",
    "generate_many",
    "load",
    "trace",
    "transcribe",
]
