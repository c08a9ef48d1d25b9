"""Chooses the values that an activation's bytes stand for, from its statistics.

A few channels of an activation are often far larger than the rest. Giving each channel a step of
its own moves that imbalance into the weights, as SmoothQuant does. How far to move it is decided by
the error of the layers' outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.statistics import Statistics
from tilewright.core.storage.channels import feature_scales

TOP = 255
ROW_STEPS = TOP - 1
"""Between a row's extremes. One step is spare, so that the zero point can be a whole number."""

# A channel's step is its own range to this power, times the widest range to the rest. Below 1, the
# narrower channels have room for values that the examples lacked.
_BALANCES = (0.0, 0.25, 0.5, 0.75)
# No step is smaller than this share of the largest: the examples may have left a channel idle.
_LEAST_STEP = 1 / 16
# Errors are estimated from this many of a layer's features.
_SAMPLED_FEATURES = 128


@dataclass(frozen=True)
class Grid:
    """An element is `(byte - zero) * step + shift`. The arrays have an entry for each channel."""

    step: np.ndarray
    shift: np.ndarray
    zero: int | None = None
    """If None, each row gets a zero point and a further scale at run time."""

    @staticmethod
    def plain(channels: int) -> "Grid":
        return Grid(np.ones(channels, np.float32), np.zeros(channels, np.float32))

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """What the program makes of these values."""
        steps = (rows - self.shift) / self.step
        if self.zero is not None:
            return np.clip(np.rint(steps), -self.zero, TOP - self.zero) * self.step + self.shift
        spans = steps.max(1, keepdims=True, initial=0) - steps.min(1, keepdims=True, initial=0)
        scales = np.maximum(spans / ROW_STEPS, np.finfo(np.float32).tiny)
        return np.rint(steps / scales) * scales * self.step + self.shift


@dataclass(frozen=True)
class Choice:
    grid: Grid
    error: float
    """Estimated, as a share of the deviation of the layers' outputs."""


def best_grid(
    seen: Statistics, weights: Sequence[np.ndarray], is_fixed: bool, may_shift: bool
) -> Choice:
    """For the layers that read one tensor, whose weights are `[group, feature, tap, channel]`."""
    weights = list(map(_some_features, weights))
    deviations = seen.samples - seen.samples.mean(0)
    signals = [np.square(_outputs(deviations, each)).mean(0).sum() or 1 for each in weights]
    variances = np.square(deviations).mean(0)

    def error(grid: Grid) -> float:
        """The errors of the channels and of the weights count as independent."""
        squares, noises = np.square(grid.nearest(seen.samples) - seen.samples).mean(0), []
        for each in weights:
            groups, features, taps, _ = each.shape
            own, spread, step = (x.reshape(groups, -1) for x in (squares, variances, grid.step))
            scaled = (each * step[:, None, None]).reshape(groups * features, taps, -1)
            scales = np.square(feature_scales(scaled)).reshape(groups, features).sum(1)
            of_weights = scales @ (spread / np.square(step)).sum(1) * taps / 12
            noises.append(of_weights + (np.square(each).sum((1, 2)) * own).sum())
        return float(np.sqrt(np.mean(np.divide(noises, signals))))

    shifts = [np.zeros_like(seen.mean), *([seen.mean] if may_shift and seen.low.min() < 0 else [])]
    grids = [_grid(seen, x, balance, is_fixed) for x in shifts for balance in _BALANCES]
    return min((Choice(each, error(each)) for each in grids), key=lambda each: each.error)


def storage_grid(seen: Statistics) -> Grid:
    """For a tensor that no layer multiplies as integers, so that steps cost the weights nothing."""
    return _grid(seen, np.zeros_like(seen.mean), _BALANCES[-1], is_fixed=True)


def output_error(seen: Statistics, grid: Grid, exact: np.ndarray, rounded: np.ndarray) -> float:
    """Of one layer, as a share of its output's deviation. A constant error is corrected."""
    wanted = _outputs(seen.samples, _some_features(exact))
    errors = _outputs(grid.nearest(seen.samples), _some_features(rounded)) - wanted
    return float(np.sqrt(errors.var(0).sum() / (wanted.var(0).sum() or np.inf)))


def _grid(seen: Statistics, shift: np.ndarray, balance: float, is_fixed: bool) -> Grid:
    above, below = np.maximum(seen.high - shift, 0), np.maximum(shift - seen.low, 0)
    if not (span := float(above.max()) + float(below.max())) > np.finfo(np.float32).eps ** 4:
        return Grid(np.ones_like(shift), shift, TOP // 2 if is_fixed else None)
    zero = int(np.clip(round(TOP * below.max() / span), below.any(), TOP - int(above.any())))
    needed = np.maximum(above / max(TOP - zero, 1), below / max(zero, 1))
    shares = np.maximum((needed / needed.max()) ** balance, _LEAST_STEP)
    return Grid(shares * needed.max(), shift, zero) if is_fixed else Grid(shares, shift)


def _some_features(weights: np.ndarray) -> np.ndarray:
    groups, features, taps, _ = weights.shape
    return weights[:, :: max(1, groups * features // _SAMPLED_FEATURES)]


def _outputs(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each tap counts as a feature of its own."""
    groups, *_, channels = weights.shape
    inputs = rows.reshape(len(rows), groups, channels).swapaxes(0, 1)
    results = inputs @ weights.reshape(groups, -1, channels).swapaxes(1, 2)
    return results.swapaxes(0, 1).reshape(len(rows), -1)
