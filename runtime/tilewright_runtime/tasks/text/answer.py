"""The answer to one prompt: its tokens and its text so far, and why it has ended."""

from typing import Literal

from tilewright_runtime.system.locks import exclusive, fork_safe_lock
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.text.codec import TextStream
from tilewright_runtime.tasks.text.rules import Rules

StopReason = Literal["end", "stop", "max_tokens", "context", "error"]

# An answer goes on beside the others while its reader has fewer tokens than this still to read.
# With one, a reader in another thread would miss every other step.
_AHEAD = 2


class Answer:
    """The step of any thread may add tokens to it, while another thread reads."""

    def __init__(self, rules: Rules, asked: int) -> None:
        """Takes in `asked` the most tokens that the caller allows, whatever the context."""
        self.rules, self._asked = rules, asked
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.read = 0
        self.is_paced = True
        """Whether the answer waits for its reader, who has `read` so many tokens."""
        self.text: TextStream | None = None
        self._decoded, self._decoding = 0, fork_safe_lock()

    def is_ahead(self) -> bool:
        return self.is_paced and len(self.tokens) - self.read >= _AHEAD

    def add(self, token: int) -> bool:
        """Takes the next token, and returns whether the answer has ended."""
        if token in self.rules.end_tokens:
            self.stop_reason = "end"
            return True
        self.tokens.append(token)
        if self.rules.settings.stop and self._decode().has_stopped:
            self.stop_reason = "stop"
        elif len(self.tokens) == self.rules.most:
            self.stop_reason = "max_tokens" if len(self.tokens) == self._asked else "context"
        return self.stop_reason is not None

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
