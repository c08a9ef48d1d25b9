"""Proposes draft tokens by prompt lookup: what followed when the sequence last ended alike."""

from collections.abc import Sequence

_SHORTEST_MATCH, _FIRST_DRAFTS = 3, 2


class Drafter:
    """Drafts for one sequence. Each miss doubles the length of the match that a draft needs."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        """The position after the latest occurrence of each run of tokens."""
        self._indexed = self._match = _SHORTEST_MATCH
        self._count = _FIRST_DRAFTS

    def propose(self, sequence: Sequence[int], most: int) -> list[int]:
        """Returns up to `most` draft tokens. The sequence may only have grown since last time."""
        end = len(sequence)
        for at in range(self._indexed, end):
            self._followers[tuple(sequence[at - _SHORTEST_MATCH : at])] = at
        self._indexed = max(self._indexed, end)
        at = self._followers.get(tuple(sequence[-_SHORTEST_MATCH:]), 0)
        if at < self._match or sequence[at - self._match : at] != sequence[-self._match :]:
            return []
        # A match that overlaps the end is a cycle, which goes on.
        return [sequence[at + step % (end - at)] for step in range(min(self._count, most))]

    def learn(self, proposed: int, accepted: int) -> None:
        self._match = max(self._match // 2, _SHORTEST_MATCH) if accepted else 2 * self._match
        self._count = 2 * accepted + 1 if accepted == proposed else max(accepted, _FIRST_DRAFTS)
