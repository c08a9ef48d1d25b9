"""Loads and runs programs that Tilewright compiled. Needs neither PyTorch nor the compiler."""

from tilewright_runtime.embedding import embed
from tilewright_runtime.errors import (
    ArgumentError,
    CompileError,
    Error,
    LoadError,
    RunError,
    UsageError,
)
from tilewright_runtime.gpus.tensor import DeviceTensor
from tilewright_runtime.language.generation import Generation, generate
from tilewright_runtime.language.many import generate_many
from tilewright_runtime.language.settings import GenerationWarning
from tilewright_runtime.program import Program, load
from tilewright_runtime.speech.transcription import Segment, Transcription, transcribe
from tilewright_runtime.tasks import TruncationWarning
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
