"""The tensors that calibration observes, and the statistics that it gathers of them."""

from dataclasses import dataclass

import numpy as np

from tilewright.mlir import ir

# The memory for moments grows with this, times the channels.
_MAX_BLOCK = 2048
# Enough rows to estimate an error within a few percent, at 2 MB for a tensor.
_SAMPLE_ELEMENTS, _LEAST_SAMPLES, _MOST_SAMPLES = 1 << 19, 64, 8192
# Below this, products of f32 have lost digits to underflow, and their matrix may be indefinite.
_LEAST_PRODUCT = 1e-30


@dataclass(frozen=True)
class Probe:
    """A tensor, seen as rows of channels."""

    value: ir.Value
    channels: tuple[int, ...]
    """The axes that make up a row, outermost first."""
    with_moments: bool = True
    with_samples: bool = True


@dataclass(frozen=True)
class Moments:
    """The mean product of each two inputs of a layer."""

    blocks: list[np.ndarray]
    """The blocks along the diagonal. Inputs of different blocks count as independent."""
    rows: int
    """The number of rows that were seen."""

    @property
    def mean_squares(self) -> np.ndarray:
        return np.concatenate([np.diag(each) for each in self.blocks])

    def relative_error(self, exact: np.ndarray, rounded: np.ndarray) -> float:
        """Estimates how far the outputs with `rounded` are off, over their root mean square."""
        cuts = np.cumsum([len(each) for each in self.blocks])[:-1]

        def power(matrix: np.ndarray) -> float:
            parts = zip(np.split(matrix, cuts, 1), self.blocks, strict=True)
            return abs(sum(float((part @ block * part).sum()) for part, block in parts))

        return (power(rounded - exact) / (power(exact) or np.inf)) ** 0.5


class Statistics:
    """The range, mean and moments of each channel, in memory that does not grow with the rows."""

    def __init__(self, channels: int, with_moments: bool = True, with_samples: bool = True) -> None:
        self.rows = 0
        self.most_rows = 0
        """The most rows that one call had."""
        self.lows, self.highs = (np.full((2, channels), x, np.float32) for x in (np.inf, -np.inf))
        """The extremes of two halves of the rows, so a range can be tried on the other half."""
        self.samples = np.empty((0, channels), np.float32)
        """A uniform sample of the rows."""
        self.halves = np.empty(0, int)
        """The half that each sample is from."""
        self._calls = 0
        self._total, self._keys = np.zeros(channels), np.empty(0)
        fitting = min(_MOST_SAMPLES, _SAMPLE_ELEMENTS // channels)
        self._capacity = max(_LEAST_SAMPLES, fitting) * with_samples
        self._random = np.random.default_rng(0)
        parts = np.array_split(range(channels), -(-channels // _MAX_BLOCK)) if with_moments else []
        self._products = [np.zeros((len(each), len(each)), np.float32) for each in parts]
        """Sums over the deviations from the mean. Raw products would round a small spread away."""

    @property
    def mean(self) -> np.ndarray:
        return (self._total / self.rows).astype(np.float32)

    @property
    def is_idle(self) -> np.ndarray:
        """Marks each channel that had one value in all rows, which says nothing of its range."""
        return self.lows.min(0) == self.highs.max(0)

    @property
    def moments(self) -> Moments | None:
        parts = zip(self._products, self._by_block(self.mean), strict=True)
        return self._if_usable([x / self.rows + np.outer(mean, mean) for x, mean in parts])

    def covariances(self, unit: np.ndarray) -> Moments | None:
        """Returns the moments of `(inputs - mean) / unit`."""
        if not self._if_usable(self._products):
            return None
        parts = zip(self._products, self._by_block(unit), strict=True)
        return self._if_usable([x / self.rows / by / by[:, None] for x, by in parts])

    def _if_usable(self, blocks: list[np.ndarray]) -> Moments | None:
        sizes = [np.abs(each).max() for each in blocks]
        is_usable = sizes and all(x == 0 or _LEAST_PRODUCT < x < np.inf for x in sizes)
        return Moments(blocks, self.rows) if is_usable else None

    def _by_block(self, values: np.ndarray) -> list[np.ndarray]:
        """Cuts the last axis, which has the channels, as the blocks of the moments do."""
        ends = np.cumsum([len(each) for each in self._products], dtype=int)
        return np.split(values, ends, -1)[:-1]

    def _add_sums(self, rows: np.ndarray) -> None:
        """Merges the products about the new rows' own mean with the earlier ones, as Chan does."""
        total, count = rows.sum(0, np.float64), self.rows + len(rows)
        mean = total / len(rows)
        drift = (mean - self._total / max(self.rows, 1)) * (self.rows * len(rows) / count) ** 0.5
        parts = map(self._by_block, (rows, mean.astype(np.float32), drift.astype(np.float32)))
        for products, part, center, moved in zip(self._products, *parts, strict=True):
            deviations = np.vstack([part, moved])
            deviations[:-1] -= center
            products += deviations.T @ deviations
        self._total, self.rows = self._total + total, count

    def add(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        self._add_sums(rows)
        self.most_rows = max(self.most_rows, len(rows))
        # The rows of one call resemble each other, so they stay together. Only the first call's are
        # divided, since it may be the only one.
        halves = np.full(len(rows), self._calls % 2)
        halves[len(rows) // 2 + 1 :] |= not self._calls
        self._calls += 1
        for half, part in enumerate(np.split(rows, [np.count_nonzero(halves == 0)])):
            self.lows[half] = np.minimum(self.lows[half], part.min(0, initial=np.inf))
            self.highs[half] = np.maximum(self.highs[half], part.max(0, initial=-np.inf))
        keys = np.concatenate([self._keys, self._random.random(len(rows))])
        kept, old = np.sort(np.argsort(keys)[: self._capacity]), len(self._keys)
        parts = self.samples[kept[kept < old]], rows[kept[kept >= old] - old]
        self.samples, self._keys = np.concatenate(parts), keys[kept]
        self.halves = np.concatenate([self.halves, halves])[kept]
