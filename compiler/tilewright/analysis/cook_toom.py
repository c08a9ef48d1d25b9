"""The matrices of Winograd's convolution F(m, 3): outputs = A ((G filter) * (B inputs))."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

TAPS = 3

# The points at which the polynomials are evaluated, besides infinity. Pairs of opposite sign halve
# a transform's work, and 0.625 and 1.5 give several times less rounding error than 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

TILES = tuple(_POINTS)


@dataclass(frozen=True)
class Transforms:
    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray
    recovery: np.ndarray
    """A left inverse of `filters`. It recovers the taps from a filter's values at four points."""


@cache
def transforms(tile: int) -> Transforms:
    points = np.array(_POINTS[tile], np.float64)
    others = [np.delete(points, at) for at in range(len(points))]
    inputs = [[*polynomial.polyfromroots(each), 0] for each in others]
    norms = np.array([np.prod(point - each) for point, each in zip(points, others, strict=True)])

    def evaluation(degrees: int, scale: np.ndarray) -> np.ndarray:
        powers = np.vander(points, degrees, increasing=True) / scale[:, None]
        return np.vstack([powers, np.eye(degrees)[-1]])

    # The values at 0 and at infinity give the outer taps, and the odd part gives the middle one.
    recovery = np.zeros((TAPS, len(points) + 1))
    recovery[0, 0], recovery[2, -1] = norms[0], 1
    recovery[1, 1:3] = np.array([1, -1]) * norms[1] / (2 * points[1])
    return Transforms(
        np.array([*inputs, polynomial.polyfromroots(points)]),
        evaluation(TAPS, norms),
        evaluation(tile, np.ones_like(points)).T,
        recovery,
    )
