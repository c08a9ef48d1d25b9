"""What a language model's program carries besides its code and weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from tilewright_runtime.errors import LoadError, UsageError

_SETTINGS, _TOKENIZER = "language.json", "tokenizer.json"


def is_language_model(attachments: Mapping[str, bytes]) -> bool:
    return _SETTINGS in attachments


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

    def to_attachments(self) -> dict[str, bytes]:
        settings = asdict(self)
        tokenizer = settings.pop("tokenizer")
        files = {_SETTINGS: json.dumps(settings, indent=2).encode()}
        return files | ({_TOKENIZER: tokenizer} if tokenizer else {})

    @staticmethod
    def from_attachments(files: Mapping[str, bytes]) -> "Description":
        if _SETTINGS not in files:
            raise UsageError(
                "the program is not a language model: generate needs one that was compiled from "
                "an hf: source, as by `tilewright compile hf:NAME -o model.vmfb`"
            )
        try:
            return Description(**json.loads(files[_SETTINGS]), tokenizer=files.get(_TOKENIZER))
        except (ValueError, TypeError) as error:
            raise LoadError(
                f"this runtime cannot read the program's {_SETTINGS} ({error}); upgrade Tilewright"
            ) from error
