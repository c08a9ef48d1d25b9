"""Guesses a sequence's next tokens from what followed when it last ended in the same way."""

from collections.abc import Sequence

_SHORTEST_MATCH, _FIRST_GUESSES = 3, 2


class Drafter:
    """Each miss doubles the match that it asks for, so a text that does not repeat has few."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        """For each run of tokens, the position after its latest occurrence."""
        self._indexed = self._match = _SHORTEST_MATCH
        self._count = _FIRST_GUESSES

    def propose(self, sequence: Sequence[int], most: int) -> list[int]:
        """The sequence may only have grown since the last call."""
        end = len(sequence)
        for at in range(self._indexed, end):
            self._followers[tuple(sequence[at - _SHORTEST_MATCH : at])] = at
        self._indexed = max(self._indexed, end)
        at = self._followers.get(tuple(sequence[-_SHORTEST_MATCH:]), 0)
        if at < self._match or sequence[at - self._match : at] != sequence[-self._match :]:
            return []
        # A match that overlaps the end is a cycle, which goes on.
        return [sequence[at + step % (end - at)] for step in range(min(self._count, most))]

    def learn(self, guessed: int, right: int) -> None:
        self._match = max(self._match // 2, _SHORTEST_MATCH) if right else 2 * self._match
        self._count = 2 * right + 1 if right == guessed else max(right, _FIRST_GUESSES)
