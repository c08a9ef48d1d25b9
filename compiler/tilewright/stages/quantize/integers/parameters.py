"""Chooses the quantization parameters of an activation from its statistics.

A few channels of an activation are often far larger than the rest. Giving each channel a scale of
its own moves that imbalance into the weights, as SmoothQuant does. How far to move it is decided by
the error of the layers' outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap

import numpy as np

from tilewright.weights.channels import feature_scales
from tilewright.weights.statistics import Statistics

TOP = 255
ROW_SPAN = TOP - 1
"""The integers between a row's extremes. One is spare, so that the zero point can be whole."""

# A channel's scale is its own range to this power, times the widest range to the rest. Below 1, the
# narrower channels have room for values that the examples lacked.
_BALANCES = (0.0, 0.3, 0.6)
# A fixed range reaches this many times as far as the examples did. Few examples have not shown all
# extremes, and a clipped value costs far more than a coarser scale.
_MARGINS = (1.0, 1.3, 1.7)
_LEAST_SPAN = 1e-30
# No scale is smaller than this share of the largest: a channel may have been nearly idle.
_LEAST_SCALE = 1 / 16
# Errors are estimated from this many of a layer's features, or fewer if they have more taps in all.
_SAMPLED_FEATURES, _SAMPLED_TAPS = 128, 1152


@dataclass(frozen=True)
class Parameters:
    """An element is `(byte - zero) * scale + shift`. The arrays have an entry for each channel."""

    scale: np.ndarray
    shift: np.ndarray
    """A whole multiple of the scale."""
    zero: int | None = None
    """The zero point, or None if each row gets one, and a further scale, at run time."""

    @staticmethod
    def plain(channels: int) -> "Parameters":
        return Parameters(np.ones(channels, np.float32), np.zeros(channels, np.float32))

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """Quantizes and dequantizes rows as the program will."""
        units = (rows - self.shift) / self.scale
        if self.zero is not None:
            return np.clip(np.rint(units), -self.zero, TOP - self.zero) * self.scale + self.shift
        spans = units.max(1, keepdims=True, initial=0) - units.min(1, keepdims=True, initial=0)
        scales = np.maximum(spans / ROW_SPAN, np.finfo(np.float32).tiny)
        return np.rint(units / scales) * scales * self.scale + self.shift


def best_parameters(
    seen: Statistics,
    weights: Sequence[np.ndarray],
    is_fixed: bool,
    may_shift: bool,
    may_saturate: bool,
) -> tuple[Parameters, float]:
    """Returns the best parameters for an input that layers with these weights share, and their
    estimated error as a share of the deviation of the outputs. The weights are laid out as
    `Layer.values` returns them."""
    weights = list(map(_some_features, weights))
    deviations = seen.samples - seen.samples.mean(0)
    signals = [np.square(_outputs(deviations, each)).mean(0).sum() or 1 for each in weights]
    variances = np.square(deviations).mean(0)

    def error(recipe: _Recipe) -> float:
        """Estimates the error, taking those of the channels and of the weights as independent."""
        params, errors, noises = recipe.fit(seen), recipe.squared_errors(seen), []
        for each in weights:
            groups, features, taps, _ = each.shape
            own, spread, scale = (x.reshape(groups, -1) for x in (errors, variances, params.scale))
            scaled = (each * scale[:, None, None]).reshape(groups * features, taps, -1)
            scales = np.square(feature_scales(scaled, may_saturate)).reshape(groups, -1).sum(1)
            of_weights = scales @ (spread / np.square(scale)).sum(1) * taps / 12
            noises.append(of_weights + (np.square(each).sum((1, 2)) * own).sum())
        return float(np.sqrt(np.mean(np.divide(noises, signals))))

    centerings = {False, may_shift and bool(seen.lows.min() < 0)}
    recipes = starmap(_Recipe, product(_BALANCES, centerings, _MARGINS if is_fixed else [None]))
    return min(((x.fit(seen), error(x)) for x in recipes), key=lambda each: each[1])


def storage_parameters(seen: Statistics) -> Parameters:
    """Returns the parameters with the least error in the tensor itself, whoever reads it."""
    recipes = starmap(_Recipe, product(_BALANCES, [False], _MARGINS))
    return min(recipes, key=lambda each: each.squared_errors(seen).sum()).fit(seen)


def output_error(
    seen: Statistics, params: Parameters, exact: np.ndarray, rounded: np.ndarray
) -> float:
    """Measures a layer's error over its output's deviation, less what the bias can correct."""
    wanted = _outputs(seen.samples, _some_features(exact))
    errors = _outputs(params.nearest(seen.samples), _some_features(rounded)) - wanted
    return float(np.sqrt(errors.var(0).sum() / (wanted.var(0).sum() or np.inf)))


@dataclass(frozen=True)
class _Recipe:
    """One way to derive parameters from statistics."""

    balance: float
    is_centered: bool
    margin: float | None
    """One of `_MARGINS`, or None to leave the range to the run time."""

    def fit(self, seen: Statistics, halves: Sequence[int] = (0, 1)) -> Parameters:
        shift = seen.mean * self.is_centered
        above = (seen.highs[list(halves)] - shift).max(0, initial=0)
        below = (shift - seen.lows[list(halves)]).max(0, initial=0)
        if (span := float(above.max()) + float(below.max())) < _LEAST_SPAN:
            return replace(
                Parameters.plain(len(shift)), zero=None if self.margin is None else TOP // 2
            )
        zero = int(np.clip(round(TOP * below.max() / span), below.any(), TOP - int(above.any())))
        needed = np.maximum(above / max(TOP - zero, 1), below / max(zero, 1))
        shares = np.maximum((needed / needed.max()) ** self.balance, _LEAST_SCALE)
        # A channel that never varied may later take any value that the others did.
        shares[seen.is_idle] = 1
        scale = shares * needed.max() * (self.margin or 1)
        return Parameters(
            scale, np.rint(shift / scale) * scale, None if self.margin is None else zero
        )

    def squared_errors(self, seen: Statistics) -> np.ndarray:
        """Cross-validates each channel: each half of the samples meets the other's fit."""
        parts = ((seen.samples[seen.halves == x], self.fit(seen, [1 - x])) for x in (0, 1))
        first, second = (np.square(params.nearest(x) - x).sum(0) for x, params in parts)
        return (first + second) / len(seen.samples)


def _some_features(weights: np.ndarray) -> np.ndarray:
    groups, features, taps, _ = weights.shape
    wanted = min(_SAMPLED_FEATURES, math.ceil(_SAMPLED_TAPS / taps))
    return weights[:, :: max(1, groups * features // wanted)]


def _outputs(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiplies rows by a weight, each of whose taps counts as a feature of its own."""
    groups, *_, channels = weights.shape
    inputs = rows.reshape(len(rows), groups, channels).swapaxes(0, 1)
    results = inputs @ weights.reshape(groups, -1, channels).swapaxes(1, 2)
    return results.swapaxes(0, 1).reshape(len(rows), -1)
