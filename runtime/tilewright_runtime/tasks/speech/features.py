"""The log-mel spectrogram of a recording, a window at a time and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.speech.description import Spectrogram
from tilewright_runtime.tasks.speech.sound import Sound
from tilewright_runtime.tasks.speech.voice import VoiceFilter

# Powers are taken to be at least this, and at most so many decades below the recording's highest.
SILENCE, _DECADES = 1e-10, 8

Transform = Callable[[np.ndarray], np.ndarray]
"""A function from the samples of whole frames to an array of those frames by bands."""


class Features:
    """The encoder's inputs for a recording, and the stretches of it that may hold speech.

    A recording that fits one window is padded with silence. A longer one is read twice, since its
    loudest moment sets the floor of every window.
    """

    def __init__(self, sound: Sound, settings: Spectrogram, transform: Transform) -> None:
        log_mels = partial(_log_mels, settings, transform)
        self._settings, head, count = settings, list[np.ndarray](), 0
        for block in (blocks := sound.blocks()):
            head.append(block)
            if (count := count + len(block)) > settings.frames * settings.hop:
                break
        self.is_long = count > settings.frames * settings.hop
        self.length, peak, voice = 0, -np.inf, VoiceFilter(settings)
        """The number of the recording's frames."""
        if self.is_long:
            for each in log_mels(chain(head, blocks)):
                self.length, peak = self.length + len(each), max(peak, each.max())
                voice.add(each)
            self._pending = log_mels(sound.blocks())
        else:
            # Only the frames that reach the sound are computed.
            tail = np.zeros(min(2 * settings.size, settings.frames * settings.hop - count), "f4")
            heard = np.concatenate([*log_mels([np.concatenate([*head, tail])])])
            self.length, peak, self._pending = -(-count // settings.hop), heard.max(), iter([heard])
            voice.add(heard[: self.length])
        self._first, self._held = 0, np.empty((0, settings.bands), np.float32)
        self._floor, self.voice = max(peak - _DECADES, np.log10(SILENCE)), voice.finish(self.length)

    def skip_pauses(self) -> None:
        """Makes the windows hold the voiced stretches end to end, and count only their frames."""
        if self.voice.length < self.length:
            self._pending = self.voice.without_pauses(self._pending)

    def forget(self, start: int) -> None:
        """Drops the frames before this one, which no later window may need."""
        self._read(start)
        self._held, self._first = self._held[start - self._first :], start

    def window(self, start: int, end: int | None = None) -> np.ndarray:
        """Returns the encoder's input from this frame on, without the sound after any `end`."""
        frames = self._settings.frames
        self._read(start + frames)
        with phase("spectrogram"):
            own = self._held[start - self._first :][:frames]
            if end is not None and end < self.voice.length:
                own = own[: end - start]
            window = np.zeros((1, self._settings.bands, frames), np.float32)
            if not self.is_long:  # its silence ends with the first window, as in transformers
                window[..., : frames - start] = (self._floor + 4) / 4
            window[0, :, : len(own)] = ((np.maximum(own, self._floor) + 4) / 4).T
        return window

    def _read(self, end: int) -> None:
        blocks, missing = [], end - self._first - len(self._held)
        while missing > 0 and (block := next(self._pending, None)) is not None:
            blocks.append(block)
            missing -= len(block)
        self._held = np.concatenate([self._held, *blocks]) if blocks else self._held


def _log_mels(
    settings: Spectrogram, transform: Transform, blocks: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yields frames by bands. Each is centred on a hop, and the sound is mirrored at its ends."""
    half, hop = settings.size // 2, settings.hop
    rest, is_first = np.empty(0, np.float32), True
    for block in blocks:
        rest = np.concatenate([rest, block])
        if is_first and len(rest) > half:
            rest, is_first = np.pad(rest, (half, 0), "reflect"), False
        # Enough stays behind to be mirrored.
        if not is_first and (count := (len(rest) - settings.size - hop) // hop) > 0:
            yield transform(rest[: (count - 1) * hop + settings.size])
            rest = rest[count * hop :]
    rest = np.pad(rest, (0, half), "reflect")
    if count := (len(rest) - settings.size) // hop:
        yield transform(rest[: (count - 1) * hop + settings.size])
