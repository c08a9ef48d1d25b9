"""One request to a language model: its tokens so far, how to choose the next, and when to stop."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tilewright_runtime.errors import Error, RunError
from tilewright_runtime.system.locks import exclusive, fork_safe_lock
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.text.codec import TextStream
from tilewright_runtime.tasks.text.drafts import Drafter
from tilewright_runtime.tasks.text.rules import Rules
from tilewright_runtime.tasks.text.sampling import Sampler

StopReason = Literal["end", "stop", "max_tokens", "context", "error"]

# A stream goes on beside the others while its reader has fewer tokens than this still to read.
# With one, a reader in another thread would miss every other step.
_AHEAD = 2


class Stream:
    """The state of one request. The step of any thread may add to it."""

    def __init__(self, start: Sequence[int], rules: Rules, sampler: Sampler, asked: int) -> None:
        """`asked` is the most tokens that the request allows, whatever the context."""
        self.sequence, self.rules, self.lookup = list(start), rules, Drafter()
        self._sampler, self._asked = sampler, asked
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.error: Error | None = None
        self.read = self.steps = self.reused = self.guessed = 0
        self.prompt_seconds = self.decoding_seconds = 0.0
        self.is_paced = True
        """Whether the stream waits for its reader, who has `read` so many tokens."""
        self.text: TextStream | None = None
        self._decoded, self._decoding = 0, fork_safe_lock()

    @property
    def is_wanted(self) -> bool:
        is_ahead = self.is_paced and len(self.tokens) - self.read >= _AHEAD
        return self.stop_reason is None and not is_ahead

    @property
    def room(self) -> int:
        """The number of tokens that the stream may still get."""
        return self.rules.most - len(self.tokens)

    def choose(self, logits: np.ndarray) -> int:
        with phase("choosing tokens"):
            self.rules.apply(logits, self.sequence)
            return self._sampler(logits)

    def add(self, token: int) -> None:
        if token in self.rules.end_tokens:
            self.stop_reason = "end"
            return
        self.sequence.append(token)
        self.tokens.append(token)
        if self.rules.settings.stop and self._decode().has_stopped:
            self.stop_reason = "stop"
        elif not self.room:
            self.stop_reason = "max_tokens" if len(self.tokens) == self._asked else "context"

    def fail(self, error: Error) -> None:
        self.error, self.stop_reason = error, "error"

    def interrupt(self) -> None:
        """Fails a stream that Ctrl-C has caught in an update, and that may so have lost text."""
        self.fail(RunError("the generation was interrupted; start it again"))

    def count_step(self, seconds: float, is_decoding: bool) -> None:
        if is_decoding:
            self.steps, self.decoding_seconds = self.steps + 1, self.decoding_seconds + seconds
        else:
            self.prompt_seconds += seconds

    def take_text(self, is_last: bool) -> str:
        """Returns the text that is new since the last call."""
        text = self._decode()
        with exclusive(self._decoding):
            self.read = self._decoded
            return text.take(is_last)

    def _decode(self) -> TextStream:
        assert self.text is not None
        with exclusive(self._decoding), phase("tokenizing"):
            for token in self.tokens[self._decoded :]:
                self._decoded += 1
                self.text.add(token, may_stop=self._decoded > self.rules.fewest)
        return self.text
