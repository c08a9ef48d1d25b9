"""What a language model's program carries besides its code and weights."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from tilewright_runtime.artifact import LANGUAGE
from tilewright_runtime.language.paging import Paging, Piece
from tilewright_runtime.language.settings import GenerationWarning, Settings
from tilewright_runtime.tasks import TOKENIZER, read_settings

ENCODE, DECODE = "encode", "decode"
"""The entry points of an encoder-decoder."""


@dataclass(frozen=True)
class Description:
    context: int
    """The tokens that a sequence of the decoder can have."""
    end_tokens: list[int]
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By the names under which a chat template finds them, such as `bos_token`."""
    chat_template: str | None = None
    tokenizer: bytes | None = None
    """In the format of the `tokenizers` library."""
    why_no_tokenizer: str | None = None
    tool_template: str | None = None
    """Takes the place of the chat template where there are tools."""
    defaults: Settings = field(default_factory=Settings)
    ignored: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's settings that `generate` does not follow."""
    start_tokens: list[int] = field(default_factory=list)
    """What an encoder-decoder's decoder starts from. A causal model has none."""
    slots: int = 0
    """In an encoder-decoder's cache, for all the beams together."""
    source_limit: int = 0
    """The most tokens that its encoder takes."""
    paging: Paging | None = None
    """Of a causal model's cache. Without it, slot i holds position i of the only sequence."""

    def arguments(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """For a step of a causal model. Without paging, it takes one piece."""
        if self.paging is not None:
            return self.paging.arguments(pieces)
        ((tokens, start, _, _),) = pieces
        return [np.array([tokens], np.int64), np.arange(start, start + len(tokens))]

    def prompt_arguments(self, tokens: Sequence[int], start: int = 0) -> list[np.ndarray]:
        """For a step of a single sequence, whose slots are in the order of its positions."""
        paging = self.paging or Paging([])
        pages = range(-(-(start + len(tokens)) // paging.page))
        return self.arguments([Piece(tokens, start, [pages] * len(paging.pools), 1)])

    def warn_of_ignored(self) -> None:
        if self.ignored:
            listed = ", ".join(f"{name}={value!r:.40}" for name, value in self.ignored.items())
            message = f"generate does not follow these settings of the checkpoint: {listed}"
            warnings.warn(message, GenerationWarning, stacklevel=3)

    def to_attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        tokenizer = settings.pop("tokenizer")
        files = {LANGUAGE: json.dumps(settings, indent=2).encode()}
        return files | ({TOKENIZER: tokenizer} if tokenizer else {})

    @staticmethod
    def from_attachments(files: Mapping[str, bytes]) -> "Description":
        return replace(read_settings(files, LANGUAGE, Description), tokenizer=files.get(TOKENIZER))
