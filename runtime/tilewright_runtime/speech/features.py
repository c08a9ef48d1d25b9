"""The log-mel spectrogram of a recording, a window at a time and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from tilewright_runtime.phases import phase
from tilewright_runtime.speech.description import Spectrogram
from tilewright_runtime.speech.sound import Sound

# Powers are taken to be at least this, and at most so many decades below the recording's highest.
SILENCE, _DECADES = 1e-10, 8

Transform = Callable[[np.ndarray], np.ndarray]
"""From the samples of whole frames to those frames by bands."""


class Features:
    """A recording that fits one window is padded with silence.

    A longer one is read twice, since its loudest moment sets the floor of every window.
    """

    def __init__(self, sound: Sound, settings: Spectrogram, transform: Transform) -> None:
        log_mels = partial(_log_mels, settings, transform)
        self._settings, head, count = settings, list[np.ndarray](), 0
        for block in sound.blocks():
            head.append(block)
            if (count := count + len(block)) > settings.frames * settings.hop:
                break
        self.is_long = count > settings.frames * settings.hop
        self._first, self._pending = 0, log_mels(sound.blocks())
        if self.is_long:
            peaks = [(len(x), x.max()) for x in log_mels(sound.blocks())]
            self.length = sum(length for length, _ in peaks)
            self._held = np.empty((0, settings.bands), np.float32)
        else:
            self.length = -(-count // settings.hop)
            """In frames."""
            self._held = np.full((settings.frames, settings.bands), np.log10(SILENCE), "f4")
            # Only the frames that reach the sound are computed.
            tail = np.zeros(min(2 * settings.size, settings.frames * settings.hop - count), "f4")
            heard = np.concatenate([*log_mels([np.concatenate([*head, tail])])])
            self._held[: len(heard)], self._pending = heard, iter(())
            peaks = [(settings.frames, heard.max())]
        self._floor = max(peak for _, peak in peaks) - _DECADES

    def window(self, start: int) -> np.ndarray:
        """As the encoder takes it. Each must start later than the last."""
        frames = self._settings.frames
        while self._first + len(self._held) < start + frames:
            if (more := next(self._pending, None)) is None:
                break
            self._held = np.concatenate([self._held, more])
        self._held, self._first = self._held[start - self._first :], start
        with phase("spectrogram"):
            own, window = self._held[:frames], np.zeros((1, self._held.shape[1], frames), "f4")
            window[0, :, : len(own)] = ((np.maximum(own, self._floor) + 4) / 4).T
        return window


def _log_mels(
    settings: Spectrogram, transform: Transform, blocks: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """Frames by bands. A frame is centred on each hop, and the sound is mirrored at its ends."""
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
