"""What `generate`, `transcribe` and `embed` share: reading a file's settings, and calling it."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

import msgspec

from tilewright_runtime.artifact import EMBEDDING, LANGUAGE, SPEECH
from tilewright_runtime.errors import Error, LoadError, UsageError
from tilewright_runtime.phases import phase
from tilewright_runtime.program import Program

TOKENIZER = "tokenizer.json"
TAKEN_OVER = (
    "a later generation has taken over the program's cache; finish one before starting the next, "
    "load the file once for each, or compile a causal model with streams"
)
# A program is for the first task whose file it carries.
_TASKS = {
    SPEECH: ("transcribe", "a speech recognizer"),
    LANGUAGE: ("generate", "a language model"),
    EMBEDDING: ("embed", "an embedding model"),
}

_Settings = TypeVar("_Settings")


def task_of(attachments: Mapping[str, bytes]) -> str | None:
    """The name of the file that describes it."""
    return next(filter(attachments.__contains__, _TASKS), None)


def require_task(program: object, file: str) -> None:
    if not isinstance(program, Program):
        raise UsageError(f"expected a program, as load(path) gives, got {type(program).__name__}")
    if (own := task_of(program.attachments)) != file:
        verb, kind = _TASKS[file]
        advice = (
            f"it is {_TASKS[own][1]}, so use {_TASKS[own][0]}"
            if own
            else (
                f"{verb} needs one that was compiled from an hf: source, "
                "as by `tilewright compile hf:NAME -o model.vmfb`"
            )
        )
        raise UsageError(f"the program is not {kind}: {advice}")


def read_settings(attachments: Mapping[str, bytes], file: str, kind: type[_Settings]) -> _Settings:
    try:
        return msgspec.json.decode(attachments[file], type=kind)
    except (msgspec.DecodeError, UsageError) as error:
        raise LoadError(
            f"this runtime cannot read the program's {file} ({error}); upgrade Tilewright"
        ) from error


def call(program: Program, entry: str, *tensors: Any) -> Any:
    """Gives the entry point's first result, if it has any."""
    with phase(entry):
        return next(iter(program[entry].call_flat(tensors)), None)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs the package {error.name}; install Tilewright or its runtime with the "
            f"extra `{extra}`, as in pip install './runtime[{extra}]'"
        ) from error


def load_tokenizer(contents: bytes, extra: str) -> Any:
    """It neither pads nor truncates."""
    library = import_extra("tokenizers", extra)
    try:
        tokenizer = library.Tokenizer.from_buffer(contents)
    except Exception as error:  # the library raises the base class
        raise LoadError(
            f"cannot read the program's tokenizer ({error}); upgrade the package tokenizers"
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def require_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{what} is not valid Unicode at character {error.start}; pass it as UTF-8"
        ) from error
