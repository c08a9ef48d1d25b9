"""What a language model's program carries besides its code and weights."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from tilewright_runtime.errors import LoadError, UsageError
from tilewright_runtime.language.conventions import CONVENTIONS, Convention
from tilewright_runtime.language.paging import Paging, Piece
from tilewright_runtime.tasks.common import TOKENIZER, character_limit, read_settings
from tilewright_runtime.tasks.text.settings import GenerationWarning, Settings, listed

LANGUAGE = "language.json"


@dataclass(frozen=True)
class Description:
    context: int
    """The most tokens that a sequence of the decoder can have."""
    end_tokens: list[int]
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The special tokens, by their names in a chat template, such as `bos_token`."""
    chat_template: str | None = None
    tokenizer: bytes | None = None
    """The tokenizer, in the format of the `tokenizers` library."""
    why_no_tokenizer: str | None = None
    tool_template: str | None = None
    """The chat template for a conversation with tools."""
    defaults: Settings = field(default_factory=Settings)
    ignored: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's settings that were left out, in a file from before they were refused."""
    start_tokens: list[int] = field(default_factory=list)
    """What an encoder-decoder's decoder starts from. A causal model has none."""
    source_limit: int = 0
    """The most tokens that its encoder takes."""
    convention_name: str = "contiguous"
    paging: Paging = field(default_factory=lambda: Paging([]))
    cleans_spaces: bool = False
    """Whether decoding drops the space before punctuation and before English contractions."""
    splits_special_tokens: bool = False
    """Whether a special token that is spelled out in a text counts as ordinary characters."""
    token_aliases: dict[int, int] = field(default_factory=dict)
    """The model's token for each of the tokenizer's that the model does not have."""
    languages: dict[str, int] = field(default_factory=dict)
    """The token of each language's code, for a translator that is told its languages."""

    @property
    def convention(self) -> Convention:
        if self.convention_name not in CONVENTIONS:
            raise LoadError("this runtime cannot call the program's model; upgrade Tilewright")
        return CONVENTIONS[self.convention_name]

    @property
    def prompt_limit(self) -> int:
        return self.source_limit or self.context

    def check_characters(self, prompt: str) -> None:
        """Refuses a text that is far too long before the tokenizer spends memory on it."""
        if len(prompt) > (most := character_limit(self.prompt_limit)):
            raise UsageError(
                f"the prompt has {len(prompt):,} characters, and a context of {self.prompt_limit} "
                f"tokens takes at most {most:,}; shorten it"
            )

    def prompt_arguments(self, tokens: Sequence[int], start: int = 0) -> list[np.ndarray]:
        """Returns a causal model's arguments for one sequence, whose slot i holds position i."""
        tables = [range(-(-(start + len(tokens)) // self.paging.page))] * len(self.paging.pools)
        return self.convention.arguments(self.paging, [Piece(tokens, start, tables, 1)])

    def warn_of_ignored(self) -> None:
        if self.ignored:
            named = listed(self.ignored)
            message = f"Tilewright does not follow these settings of the checkpoint: {named}"
            warnings.warn(message, GenerationWarning, stacklevel=3)

    def to_attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        tokenizer = settings.pop("tokenizer")
        files = {LANGUAGE: json.dumps(settings, indent=2).encode()}
        return files | ({TOKENIZER: tokenizer} if tokenizer else {})

    @staticmethod
    def from_attachments(files: Mapping[str, bytes]) -> "Description":
        return replace(read_settings(files, LANGUAGE, Description), tokenizer=files.get(TOKENIZER))
