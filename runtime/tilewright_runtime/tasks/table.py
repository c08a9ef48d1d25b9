"""The table of tasks. A program's manifest names its row."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from tilewright_runtime.errors import LoadError, UsageError
from tilewright_runtime.program import Program


@dataclass(frozen=True)
class Task:
    name: str
    verb: str
    """The name of the function and the command that do the task, and of its module here."""
    noun: str
    """What messages call a model for it."""
    examples: Literal["prompts", "texts", "sounds"]
    """What its calibration examples are. A prompt is only fed, and the others run the task."""

    @property
    def module(self) -> ModuleType:
        """The verb's module, whose `run_example(program, example)` does the task once."""
        return importlib.import_module(f".{self.verb}", __package__)


CAUSAL = Task("causal", "generate", "a language model", "prompts")
TEXT_TO_TEXT = Task("text-to-text", "generate", "a language model", "texts")
SPEECH = Task("speech", "transcribe", "a speech recognizer", "sounds")
EMBEDDING = Task("embedding", "embed", "an embedding model", "texts")
TASKS = {each.name: each for each in (CAUSAL, TEXT_TO_TEXT, SPEECH, EMBEDDING)}


def find_task(name: str | None) -> Task | None:
    if name is not None and name not in TASKS:
        raise LoadError(f"this runtime does not know the task {name!r:.40}; upgrade Tilewright")
    return TASKS.get(name or "")


def require_task(program: object, verb: str) -> None:
    """Raises UsageError, with advice, unless this is a program whose task has the verb."""
    if not isinstance(program, Program):
        raise UsageError(f"expected a program, as load(path) gives, got {type(program).__name__}")
    if (own := find_task(program.manifest.task)) and own.verb == verb:
        return
    wanted = next(each for each in TASKS.values() if each.verb == verb)
    advice = (
        f"it is {own.noun}, so use {own.verb}"
        if own
        else f"{verb} needs one that was compiled from an hf: source, "
        "as by `tilewright compile hf:NAME -o model.vmfb`"
    )
    raise UsageError(f"the program is not {wanted.noun}: {advice}")
