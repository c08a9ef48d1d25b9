"""What the scheduler serves: requests for the logits that follow sequences of tokens."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilewright_runtime.errors import Error, RunError
from tilewright_runtime.tasks.text.drafts import Drafter

_Result = TypeVar("_Result")


@dataclass(eq=False)
class TokenSequence:
    """Tokens that may only grow. To fork or rewind, make a new one: it shares the cached prefix."""

    tokens: list[int]


Strategy: TypeAlias = Generator[list[TokenSequence], list[np.ndarray], _Result]
"""A way to choose tokens. It yields sequences, and is sent the logits that follow each of them."""


class Request:
    """A running strategy, and what the scheduler knows about it. Any thread may advance it."""

    def __init__(
        self,
        strategy: Strategy[Any],
        width: int = 1,
        source: np.ndarray | None = None,
        longest: int = 0,
        is_paused: Callable[[], bool] = bool,
    ) -> None:
        """Starts the strategy, which yields up to `width` sequences at a time.

        `source` is the encoder's input. Draft tokens may extend a single sequence to the length
        `longest`. While `is_paused` holds, the request gets no steps, and may lose its cache.
        """
        self.width, self.source, self.longest, self.is_paused = width, source, longest, is_paused
        self._strategy, self._logits = strategy, dict[TokenSequence, np.ndarray]()
        self.sequences = next(strategy)
        self.drafter = Drafter()
        self.result: Any = None
        self.error: Error | None = None
        self.rounds = 0
        """The number of times that the strategy has been sent logits."""
        self.steps = self.reused_tokens = self.accepted_drafts = 0
        self.prompt_seconds = self.decoding_seconds = 0.0

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self.sequences

    @property
    def has_chosen(self) -> bool:
        """Whether the prompt is behind it, and it has chosen tokens."""
        return self.rounds > 0

    @property
    def unanswered(self) -> list[TokenSequence]:
        """The sequences that do not have their logits yet."""
        return [each for each in self.sequences if each not in self._logits]

    def receive(self, sequence: TokenSequence, logits: np.ndarray) -> None:
        """Takes a sequence's logits. With the last of them, the strategy chooses."""
        known = self._logits | {sequence: logits}
        if len(known) < len(self.sequences):
            self._logits = known
        else:
            self._resume(self._strategy.send, [known[each] for each in self.sequences])

    def refuse(self, error: RunError) -> None:
        """Raises the error inside the strategy, which may then ask for other sequences."""
        self._resume(self._strategy.throw, error)

    def fail(self, error: Error) -> None:
        self.error = error

    def interrupt(self) -> None:
        """Fails a request that Ctrl-C has caught in an update, and that may so have lost tokens."""
        self.fail(RunError("the generation was interrupted; start it again"))

    def count_step(self, seconds: float, is_decoding: bool) -> None:
        if is_decoding:
            self.steps, self.decoding_seconds = self.steps + 1, self.decoding_seconds + seconds
        else:
            self.prompt_seconds += seconds

    def _resume(self, method: Callable[[Any], list[TokenSequence]], value: object) -> None:
        try:
            self._logits, self.rounds = {}, self.rounds + 1
            self.sequences = method(value)
        except StopIteration as end:
            self.result, self.sequences = end.value, []
        except RunError as error:
            self.fail(error)
        except BaseException:
            self.interrupt()
            raise
