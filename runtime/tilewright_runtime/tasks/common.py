"""What `generate`, `transcribe` and `embed` share: reading a file's settings, and calling it."""

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import msgspec

from tilewright_runtime.errors import Error, LoadError, UsageError
from tilewright_runtime.program import Program
from tilewright_runtime.system.locks import exclusive
from tilewright_runtime.tasks.phases import phase

TOKENIZER = "tokenizer.json"

# A tokenizer needs about 100 bytes for each character that it is given, so it gets at most this
# many characters for each token that the model takes, or the second number if that is more.
_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS = 32, 100_000

_Settings = TypeVar("_Settings")
_State = TypeVar("_State")


class TruncationWarning(UserWarning):
    """Part of a text, an answer or a recording was left out, and not at the caller's request."""


def read_settings(attachments: Mapping[str, bytes], file: str, kind: type[_Settings]) -> _Settings:
    try:
        return msgspec.json.decode(attachments[file], type=kind)
    except (msgspec.DecodeError, UsageError) as error:
        raise LoadError(
            f"this runtime cannot read the program's {file} ({error}); upgrade Tilewright"
        ) from error


def task_state(program: Program, make: Callable[[], _State]) -> _State:
    """Returns what the task keeps for a program and all its entry points, made on first use.

    The state must not refer to the program, since the cycle would keep the weights in memory.
    """
    running = program._running
    if running.task is None:
        with running.state_lock:
            running.task = running.task or make()
    return running.task


def owning_cache(program: Program) -> Any:
    """Returns a lock inside which no other thread calls or resets the program."""
    program._running.turn()  # refuses a signal handler that has interrupted a call
    return exclusive(program._running.state_lock)


def call(program: Program, entry: str, *tensors: Any) -> Any:
    """Calls an entry point, and returns its first result if it has any."""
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


def character_limit(tokens: int) -> int:
    """Returns the most characters of one text, for a model that takes so many tokens."""
    return max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


def load_tokenizer(contents: bytes, extra: str, splits_special_tokens: bool) -> Any:
    """Returns a `tokenizers.Tokenizer` that neither pads nor truncates."""
    library = import_extra("tokenizers", extra)
    try:
        tokenizer = library.Tokenizer.from_buffer(contents)
    except Exception as error:  # the library raises the base class
        raise LoadError(
            f"cannot read the program's tokenizer ({error}); upgrade the package tokenizers"
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer


def require_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{what} is not valid Unicode at character {error.start}; pass it as UTF-8"
        ) from error
