"""Chooses the values that an activation's bytes stand for, from its statistics.

A few channels of an activation are often far larger than the rest. Giving each channel a step of
its own moves that imbalance into the weights, as SmoothQuant does. How far to move it is decided by
the error of the layers' outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap

import numpy as np

from tilewright.core.statistics import Statistics
from tilewright.weights.channels import feature_scales

TOP = 255
ROW_STEPS = TOP - 1
"""Between a row's extremes. One step is spare, so that the zero point can be a whole number."""

# A channel's step is its own range to this power, times the widest range to the rest. Below 1, the
# narrower channels have room for values that the examples lacked.
_BALANCES = (0.0, 0.3, 0.6)
# A fixed grid reaches this many times as far as the examples did. Few examples have not shown all
# extremes, and a clipped value costs far more than a coarser step.
_MARGINS = (1.0, 1.3, 1.7)
_LEAST_SPAN = 1e-30
# No step is smaller than this share of the largest: a channel may have been nearly idle.
_LEAST_STEP = 1 / 16
# Errors are estimated from this many of a layer's features, or fewer if they have more taps in all.
_SAMPLED_FEATURES, _SAMPLED_TAPS = 128, 1152


@dataclass(frozen=True)
class Grid:
    """An element is `(byte - zero) * step + shift`. The arrays have an entry for each channel."""

    step: np.ndarray
    shift: np.ndarray
    """A whole number of steps."""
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

    def error(recipe: _Recipe) -> float:
        """The errors of the channels and of the weights count as independent."""
        grid, squares, noises = recipe.grid(seen), recipe.squared_errors(seen), []
        for each in weights:
            groups, features, taps, _ = each.shape
            own, spread, step = (x.reshape(groups, -1) for x in (squares, variances, grid.step))
            scaled = (each * step[:, None, None]).reshape(groups * features, taps, -1)
            scales = np.square(feature_scales(scaled)).reshape(groups, features).sum(1)
            of_weights = scales @ (spread / np.square(step)).sum(1) * taps / 12
            noises.append(of_weights + (np.square(each).sum((1, 2)) * own).sum())
        return float(np.sqrt(np.mean(np.divide(noises, signals))))

    centerings = {False, may_shift and bool(seen.lows.min() < 0)}
    recipes = starmap(_Recipe, product(_BALANCES, centerings, _MARGINS if is_fixed else [None]))
    return min((Choice(x.grid(seen), error(x)) for x in recipes), key=lambda each: each.error)


def storage_grid(seen: Statistics) -> Choice:
    """For a tensor that no layer multiplies as integers. The error is the tensor's own."""
    recipes = starmap(_Recipe, product(_BALANCES, [False], _MARGINS))
    variance = seen.samples.var(0).sum() or 1
    choices = (
        Choice(x.grid(seen), math.sqrt(x.squared_errors(seen).sum() / variance)) for x in recipes
    )
    return min(choices, key=lambda each: each.error)


def output_error(seen: Statistics, grid: Grid, exact: np.ndarray, rounded: np.ndarray) -> float:
    """Of one layer, as a share of its output's deviation. A constant error is corrected."""
    wanted = _outputs(seen.samples, _some_features(exact))
    errors = _outputs(grid.nearest(seen.samples), _some_features(rounded)) - wanted
    return float(np.sqrt(errors.var(0).sum() / (wanted.var(0).sum() or np.inf)))


@dataclass(frozen=True)
class _Recipe:
    balance: float
    is_centered: bool
    margin: float | None
    """None leaves the range to the run time."""

    def grid(self, seen: Statistics, halves: Sequence[int] = (0, 1)) -> Grid:
        shift = seen.mean * self.is_centered
        above = (seen.highs[list(halves)] - shift).max(0, initial=0)
        below = (shift - seen.lows[list(halves)]).max(0, initial=0)
        if (span := float(above.max()) + float(below.max())) < _LEAST_SPAN:
            return replace(Grid.plain(len(shift)), zero=None if self.margin is None else TOP // 2)
        zero = int(np.clip(round(TOP * below.max() / span), below.any(), TOP - int(above.any())))
        needed = np.maximum(above / max(TOP - zero, 1), below / max(zero, 1))
        shares = np.maximum((needed / needed.max()) ** self.balance, _LEAST_STEP)
        # A channel that never varied may later take any value that the others did.
        shares[seen.is_idle] = 1
        step = shares * needed.max() * (self.margin or 1)
        return Grid(step, np.rint(shift / step) * step, None if self.margin is None else zero)

    def squared_errors(self, seen: Statistics) -> np.ndarray:
        """For each channel. Each half of the samples meets the grid that the other would give."""
        parts = ((seen.samples[seen.halves == x], self.grid(seen, [1 - x])) for x in (0, 1))
        first, second = (np.square(grid.nearest(x) - x).sum(0) for x, grid in parts)
        return (first + second) / len(seen.samples)


def _some_features(weights: np.ndarray) -> np.ndarray:
    groups, features, taps, _ = weights.shape
    wanted = min(_SAMPLED_FEATURES, math.ceil(_SAMPLED_TAPS / taps))
    return weights[:, :: max(1, groups * features // wanted)]


def _outputs(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each tap counts as a feature of its own."""
    groups, *_, channels = weights.shape
    inputs = rows.reshape(len(rows), groups, channels).swapaxes(0, 1)
    results = inputs @ weights.reshape(groups, -1, channels).swapaxes(1, 2)
    return results.swapaxes(0, 1).reshape(len(rows), -1)
