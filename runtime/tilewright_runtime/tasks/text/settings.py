"""How to generate. A call's keywords come first, then the checkpoint's settings, then these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tilewright_runtime.errors import UsageError

MAX_TOKENS, TEMPERATURE, MAX_BEAMS = 256, 0.7, 64
_INTEGER = int | np.integer
_NUMBER = _INTEGER | float | np.floating


class GenerationWarning(UserWarning):
    """A stored program was compiled without some of its checkpoint's settings."""


@dataclass(frozen=True)
class Settings:
    """The settings of one generation. `generate` describes those that are its keywords."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float = TEMPERATURE
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    max_length: int = 0
    """The limit for the prompt and the answer together. It counts where `max_tokens` is None."""
    min_length: int = 0
    suppressed: Sequence[int] = ()
    """Tokens that are never chosen."""
    suppressed_at_first: Sequence[int] = ()
    forced_first: int | None = None
    forced_last: Sequence[int] = ()
    """The tokens of which one ends an answer that reaches its limit."""
    no_repeat_ngram: int = 0
    """The length of a run of tokens that may not occur twice."""
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalizes: bool = False
    """Whether a beam's probabilities add up to 1 again once tokens have been ruled out."""
    unfollowed_in_sampling: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's settings that we do not follow, and that only sampling would apply."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            _require(self.max_tokens, "max_tokens", _INTEGER, 1, "a positive integer")
        for name in ("min_tokens", "top_k", "max_length", "min_length", "no_repeat_ngram"):
            if (value := getattr(self, name)) is not None:
                _require(value, name, _INTEGER, 0, "an integer from 0 up")
        _require(self.beams, "beams", _INTEGER, 1, f"from 1 to {MAX_BEAMS}", MAX_BEAMS)
        _require(self.length_penalty, "length_penalty", _NUMBER, -10, "from -10 to 10", 10)
        tiny = math.ulp(0)
        _require(self.temperature, "temperature", _NUMBER, 0, "a number from 0 up")
        _require(self.top_p, "top-p", _NUMBER, tiny, "above 0 and at most 1", 1)
        _require(self.min_p, "min-p", _NUMBER, 0, "from 0 to 1", 1)
        _require(self.repetition_penalty, "repetition_penalty", _NUMBER, tiny, "above 0")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        is_listed = isinstance(self.stop, list | tuple)
        if not (is_listed and all(isinstance(each, str) and each for each in self.stop)):
            raise UsageError(f"stop must be texts that are not empty, got {self.stop!r}")

    def token_range(self, prompt: int) -> tuple[int, int]:
        """Returns the fewest and the most tokens to generate after a prompt of this length."""
        most = self.max_tokens or max(self.max_length - prompt, 0) or MAX_TOKENS
        fewest = max(self.min_length - prompt, 0) if self.min_tokens is None else self.min_tokens
        return fewest, most


def listed(settings: Mapping[str, Any]) -> str:
    """Names a checkpoint's settings for a message, with long values cut short."""
    return ", ".join(f"{name}={value!r:.40}" for name, value in settings.items())


def _require(
    value: Any, name: str, kind: Any, least: float, wanted: str, most: float = math.inf
) -> None:
    if not (isinstance(value, kind) and least <= value <= most and value < math.inf):
        raise UsageError(f"{name} must be {wanted}, got {value!r}")
