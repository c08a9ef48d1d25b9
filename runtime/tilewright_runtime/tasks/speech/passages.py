"""Cuts a long recording between words, into passages whose windows can share steps.

Whisper starts each window where the text of the last one ended, so its windows run in turn. Within
a passage that still holds, but most passages fit one window, and none waits for another.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright_runtime.tasks.speech.voice import Voice
from tilewright_runtime.tasks.text.requests import Request

# A batch of up to so many windows saves little, so such a recording keeps Whisper's own windows.
_FEW_WINDOWS = 4
# A cut is looked for in this last share of a window. Its longest breath mostly ends a sentence.
_LAST_SHARE = 0.25


@dataclass(frozen=True)
class Segment:
    """A stretch of text, with its start and end in seconds of the recording."""

    start: float
    end: float
    text: str
    tokens: list[int]


@dataclass
class Passage:
    """A run of the kept frames, and how far it has been transcribed."""

    seek: int
    """The frame at which its next window starts."""
    said: int
    """The frame after which nothing is said."""
    end: int
    request: Request | None = None
    """The request for the window at `seek`, while that is running."""
    segments: deque[Segment] = field(default_factory=deque)
    """The segments that wait for those of the earlier passages."""

    @property
    def is_done(self) -> bool:
        return self.seek >= self.said


def split_into_passages(voice: Voice, window: int, streams: int) -> Iterator[Passage]:
    """Yields passages of `window` frames at most, or longer ones where the sound has no breath."""
    middles, start = [(each.start + each.stop) // 2 for each in voice.breaths], 0
    while streams > 1 and voice.end > max(_FEW_WINDOWS * window, start + window):
        first, late, beyond = (
            bisect_right(middles, start + share * window) for share in (0, 1 - _LAST_SHARE, 1)
        )
        # Failing a late breath, the last earlier one serves, or else the first after the window.
        nearest = max(beyond - 1, first)
        if nearest == len(middles):
            break
        at = max(range(late, beyond), key=lambda x: (len(voice.breaths[x]), x), default=nearest)
        yield Passage(start, voice.breaths[at].start, middles[at])
        start = middles[at]
    if start < voice.end:
        yield Passage(start, voice.end, voice.length)
