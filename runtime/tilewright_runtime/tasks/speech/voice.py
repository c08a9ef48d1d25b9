"""Finds the stretches of a recording that may hold speech, so that the model hears no others.

Whisper invents text for silence and for steady noise. Speech is neither: its level in some part of
the spectrum rises and falls with each syllable. So a moment counts as voiced if its level in any
group of bands lies well above the lowest that this group has shortly before, and shortly after.
The filter errs towards speech, and leaves music and clatter to the model's own judgement.

The pauses also show what the noise is like, and it is subtracted from the speech between them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tilewright_runtime.tasks.speech.description import Spectrogram

# Levels are averaged over a cell of so many frames, about half a syllable, and a group of bands.
_CELL_FRAMES, _GROUPS = 10, 8
# The average leaves out so many of the highest frames, which a click fills, and of the lowest.
_CLICK_FRAMES = 3
# In decades of power. The level of steady noise of any colour stays closer to its lowest.
_RISE = 0.6
# In seconds: how far the lowest level is looked for, what stays before and after a voiced cell for
# the sake of soft consonants, and the shortest stretch that is skipped.
_NEARBY, _MARGIN, _SHORTEST_PAUSE = 2.0, 0.4, 2.0
# In seconds. A timestamp may be off by so much, besides the margin.
_IMPRECISION = 0.8
# The mean spectrum is kept for each run of so many frames, as the pauses are known only at the end.
_SPECTRUM_FRAMES = 100
# The share of the noise's power that subtraction leaves. With less, its residue sounds like speech.
_NOISE_LEFT = 0.3
# So many unvoiced cells in a row are longer than the closure of a consonant, and lie between words.
_BREATH_CELLS = 2


class Voice:
    """The voiced stretches of a recording. The model hears them end to end, as the kept frames."""

    def __init__(
        self, stretches: Sequence[range], noises: np.ndarray, voiced: np.ndarray, rate: float
    ) -> None:
        """Takes for each stretch the power of its noise in each band.

        `voiced` has the first frame of each voiced cell, and `rate` counts the frames of a second.
        """
        self._stretches, self._noises = stretches, noises
        self._seams = [0, *accumulate(map(len, stretches))]
        self._slack = round((_MARGIN + _IMPRECISION) * rate)
        self.length = self._seams[-1]
        starts = np.array([each.start for each in stretches], np.intp)
        owners = starts.searchsorted(voiced, "right") - 1
        cells = voiced + (self._seams[:-1] - starts)[owners]
        self.end = int(cells[-1]) + _CELL_FRAMES if len(cells) else 0
        """The kept frame after which nothing is said."""
        (gaps,) = np.nonzero(np.diff(cells) > _BREATH_CELLS * _CELL_FRAMES)
        self.breaths = [range(cells[at] + _CELL_FRAMES, cells[at + 1]) for at in gaps]
        """The unvoiced runs among the kept frames, in which a cut splits no word."""

    def without_pauses(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields the kept frames of consecutive blocks of log-mels, with their noise subtracted."""
        edges, first = np.array([(x.start, x.stop) for x in self._stretches]).ravel(), 0
        for block in blocks:
            passed = edges.searchsorted(np.arange(first, first + len(block)), "right")
            is_kept, first = passed % 2 == 1, first + len(block)
            noise = self._noises[passed[is_kept] // 2]
            yield np.log10(np.maximum(_powers(block[is_kept]) - noise, _NOISE_LEFT * noise))

    def locate(self, start: int, end: int) -> tuple[int, int]:
        """Returns where in the recording a segment of the kept frames starts and ends.

        One that reaches just over a seam is held to its own side, or it would span the whole pause.
        """
        slack, seams = min(self._slack, (end - start) / 2), self._seams
        first = bisect_right(seams, start + slack, hi=len(seams) - 1) - 1
        last = max(first, bisect_left(seams, end - slack, hi=len(seams) - 1) - 1)
        return (
            self._stretches[first].start + max(start - seams[first], 0),
            self._stretches[last].start + min(end, seams[last + 1]) - seams[last],
        )


class VoiceFilter:
    """Takes a recording's log-mel frames in order. It keeps about 2 MB for each hour."""

    def __init__(self, settings: Spectrogram) -> None:
        self._rate, self._rest = settings.rate / settings.hop, np.empty((0, settings.bands), "f4")
        self._edges = np.arange(_GROUPS + 1) * settings.bands // _GROUPS
        self._cells, self._spectra = list[np.ndarray](), [self._rest]

    def add(self, log_mels: np.ndarray) -> None:
        frames = np.concatenate([self._rest, log_mels])
        whole = _runs(frames, _SPECTRUM_FRAMES)
        self._spectra.append(_powers(whole).mean(1))
        self._add_cells(frames[: len(whole) * _SPECTRUM_FRAMES])
        self._rest = frames[len(whole) * _SPECTRUM_FRAMES :]

    def finish(self, length: int) -> Voice:
        """Returns the voiced stretches of the recording, which has so many frames."""
        self._add_cells(self._rest)
        rate, spectra = self._rate, np.concatenate(self._spectra)
        nearby, margin, pause = (round(x * rate) for x in (_NEARBY, _MARGIN, _SHORTEST_PAUSE))
        voiced = _rising(np.concatenate(self._cells), nearby // _CELL_FRAMES) * _CELL_FRAMES
        if not len(voiced):
            return Voice([], spectra, voiced, rate)
        # The pauses lie before each voiced cell and after the last one.
        ends = np.append(0, voiced + _CELL_FRAMES + margin)
        starts = np.append(voiced - margin, length)
        is_pause = starts - ends >= pause
        firsts, lasts = np.append(0, starts[is_pause]), np.append(ends[is_pause], length)
        stretches = [x for x in map(range, firsts.tolist(), lasts.tolist()) if x]
        return Voice(stretches, _noises(spectra, stretches), voiced, rate)

    def _add_cells(self, log_mels: np.ndarray) -> None:
        # A matmul would wake the threads of numpy's BLAS, which then spin beside the model's.
        levels = np.add.reduceat(log_mels, self._edges[:-1], 1) / np.diff(self._edges).astype("f4")
        cells = np.sort(_runs(levels, _CELL_FRAMES), 1)
        self._cells.append(cells[:, _CLICK_FRAMES:-_CLICK_FRAMES].mean(1))


def _runs(frames: np.ndarray, size: int) -> np.ndarray:
    """Splits frames into runs of this size, and leaves out the rest."""
    count = len(frames) // size
    return frames[: count * size].reshape(count, size, frames.shape[1])


def _powers(log_mels: np.ndarray) -> np.ndarray:
    return np.exp(log_mels * np.float32(np.log(10)))


def _noises(spectra: np.ndarray, stretches: Sequence[range]) -> np.ndarray:
    """Estimates each stretch's noise as the least mean power of it and of the pauses around it."""
    edges = [
        0,
        *(at for x in stretches for at in (x.start, x.stop)),
        len(spectra) * _SPECTRUM_FRAMES,
    ]
    parts = (spectra[-(-a // _SPECTRUM_FRAMES) : b // _SPECTRUM_FRAMES] for a, b in pairwise(edges))
    unknown = np.full(spectra.shape[1], np.inf, np.float32)
    means = np.array([each.mean(0) if len(each) else unknown for each in parts])
    around = np.minimum(means[:-1:2], means[2::2])
    return np.where(around < np.inf, np.minimum(around, means[1::2]), 0)


def _rising(cells: np.ndarray, reach: int) -> np.ndarray:
    """Returns the cells that rise above the lowest level within reach on each of their sides."""
    if not len(cells):
        return np.empty(0, np.intp)
    padded = np.pad(cells, ((reach, reach), (0, 0)), "reflect")
    lowest = np.lib.stride_tricks.sliding_window_view(padded, reach + 1, 0).min(2)
    return np.flatnonzero((cells - np.maximum(lowest[:-reach], lowest[reach:])).max(1) > _RISE)
