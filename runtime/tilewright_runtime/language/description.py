"""What a language model's program carries besides its code and weights."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from tilewright_runtime.artifact import LANGUAGE
from tilewright_runtime.errors import LoadError, UsageError
from tilewright_runtime.language.settings import GenerationWarning, Settings

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Description:
    context: int
    """The slots of the cache."""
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

    def warn_of_ignored(self) -> None:
        if self.ignored:
            listed = ", ".join(f"{name}={value!r:.40}" for name, value in self.ignored.items())
            message = f"generate does not follow these settings of the checkpoint: {listed}"
            warnings.warn(message, GenerationWarning, stacklevel=3)

    def to_attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        tokenizer = settings.pop("tokenizer")
        files = {LANGUAGE: json.dumps(settings, indent=2).encode()}
        return files | ({_TOKENIZER: tokenizer} if tokenizer else {})

    @staticmethod
    def from_attachments(files: Mapping[str, bytes]) -> "Description":
        if LANGUAGE not in files:
            raise UsageError(
                "the program is not a language model: generate needs one that was compiled from "
                "an hf: source, as by `tilewright compile hf:NAME -o model.vmfb`"
            )
        try:
            read = msgspec.json.decode(files[LANGUAGE], type=Description)
            return replace(read, tokenizer=files.get(_TOKENIZER))
        except (msgspec.DecodeError, UsageError) as error:
            raise LoadError(
                f"this runtime cannot read the program's {LANGUAGE} ({error}); upgrade Tilewright"
            ) from error
