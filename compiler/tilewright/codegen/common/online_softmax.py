"""The online softmax, which rescales its accumulators when a block of keys has a larger logit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.codegen.common import narrowing, vectors
from tilewright.codegen.common.matrix import Matrix, Row, Run
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.attention import HIDING, LOWEST
from tilewright.targets import VectorUnit

# Adding this rounds to a whole number, and leaves that number plus f32's exponent bias in the
# lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# The coefficients of 2**x on [-0.5, 0.5], highest power first. The relative error is under 2e-7.
_POWER_OF_TWO = (1.3264727e-3, 9.6715126e-3, 5.5507336e-2, 0.24022242, 0.69314697, 1.0)
# A shorter polynomial for weights in bf16. Its error is 1e-4, a twentieth of their rounding's.
_ROUGH_POWER_OF_TWO = (5.5009102e-2, 0.24221098, 0.69328289, 1.0)


@dataclass(frozen=True)
class OnlineSoftmax:
    acc: Matrix
    """A row for each query, with the sum so far of the values times their weights."""
    state: Matrix
    """A row for each query: its largest logit in every lane, then a vector of partial sums."""
    width: int
    lanes: int
    pairs_for: VectorUnit | None = None
    """The vector unit that multiplies the weights as pairs of bf16, or None if they stay f32."""

    @property
    def step(self) -> int:
        """The number of keys that are processed at a time."""
        return self.lanes * (2 if self.pairs_for else 1)

    def start(self, query: Index) -> None:
        zeros, state = vectors.zeros(self.lanes, ir.F32Type.get()), self.state.row(query)
        state.store(self._largest, vectors.constant(LOWEST, zeros))
        state.store(self._totals, zeros)
        for column in emit.loop(0, self.width, self.lanes):
            self.acc.row(query).store(Run(column, self.lanes), zeros)

    def find_largest(
        self,
        query: Index,
        scores: Row,
        length: Index,
        is_ragged: bool,
        logits: Callable[[Run, ir.Value], ir.Value],
        has_earlier: emit.Condition,
    ) -> None:
        """Replaces a query's scores by its logits, and corrects what earlier blocks have summed."""
        lanes, state = self.step, self.state.row(query)
        whole = length - length % lanes if is_ragged else length

        def mask(at: Index, largest: list[ir.Value], valid: Index | None = None) -> list[ir.Value]:
            run = Run(at, lanes, valid)
            values = logits(run, scores.load(Run(at, lanes)))
            if valid is not None:
                values = arith.select(run.mask(), values, vectors.constant(-math.inf, values))
            scores.store(Run(at, lanes), values)
            return [larger(vectors.fold(values, larger, self.lanes), largest[0])]

        before = state.load(self._largest)
        found = emit.accumulate(0, whole, lanes, [before], mask)
        if is_ragged:
            found = emit.accumulate(
                whole, length, lanes, found, lambda i, x: mask(i, x, length - i)
            )
        largest = vectors.splat(vectors.fold(found[0], larger), self.lanes)
        state.store(self._largest, largest)
        for _ in emit.when(has_earlier):
            correction = _exp(arith.subf(before, largest))
            state.store(self._totals, arith.mulf(state.load(self._totals), correction))
            self._scale(query, correction)

    def exponentiate(self, query: Index, logits: Row, length: Index, weights: Row) -> None:
        """Turns the logits into unnormalized weights, which may overwrite them."""
        lanes, step, state = self.lanes, self.step, self.state.row(query)
        largest = vectors.splat(state.scalar(0), step)

        def exponentiate(at: Index, totals: list[ir.Value]) -> list[ir.Value]:
            shifted = arith.subf(logits.load(Run(at, step)), largest)
            powers = _exp(shifted, _ROUGH_POWER_OF_TWO if self.pairs_for else _POWER_OF_TWO)
            stored = narrowing.to_pairs(powers, self.pairs_for) if self.pairs_for else powers
            weights.store(Run(at // (step // lanes), lanes), stored)
            return [arith.addf(totals[0], vectors.fold(powers, arith.addf, lanes))]

        (totals,) = emit.accumulate(0, length, step, [state.load(self._totals)], exponentiate)
        state.store(self._totals, totals)

    def is_fully_masked(self, query: Index) -> ir.Value:
        return is_fully_masked(self.state.row(query).scalar(0))

    def normalize(self, query: Index, first_total: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Divides a query's sums by its denominator. Returns its largest logit and that divisor."""
        state = self.state.row(query)
        total = arith.addf(vectors.fold(state.load(self._totals), arith.addf), first_total)
        self._scale(query, vectors.splat(arith.divf(vectors.constant(1, total), total), self.lanes))
        return state.scalar(0), total

    def _scale(self, query: Index, factor: ir.Value) -> None:
        acc = self.acc.row(query)
        for column in emit.loop(0, self.width, self.lanes):
            run = Run(column, self.lanes)
            acc.store(run, arith.mulf(acc.load(run), factor))

    @property
    def _largest(self) -> Run:
        return Run(Index(0), self.lanes)

    @property
    def _totals(self) -> Run:
        return Run(Index(self.lanes), self.lanes)


def is_fully_masked(largest: ir.Value) -> ir.Value:
    """Tests whether a query's largest logit is so low that a mask may hide all its keys so far."""
    return (Scalar(largest) < HIDING / 2).value


def larger(a: ir.Value, b: ir.Value) -> ir.Value:
    """Takes the maximum in one instruction, which returns `b` if either is NaN."""
    return arith.select(arith.cmpf(arith.CmpFPredicate.OGT, a, b), a, b)


def _exp(x: ir.Value, polynomial: Sequence[float] = _POWER_OF_TWO) -> ir.Value:
    """Approximates exp for x <= 0 or NaN. It is worst where the result is negligible in a sum."""

    def number(value: float) -> ir.Value:
        return vectors.constant(value, x)

    # The exponent field of 2**-127 is 0, so anything that low gives exactly zero.
    exponent = larger(number(-127), arith.mulf(x, number(math.log2(math.e))))
    rounded = arith.addf(exponent, number(_ROUNDER))
    fraction = arith.subf(exponent, arith.subf(rounded, number(_ROUNDER)))
    bits = arith.bitcast(vectors.like(x, integer(32)), rounded)
    scale = arith.bitcast(x.type, arith.shli(bits, vectors.constant(23, bits)))
    power = number(polynomial[0])
    for coefficient in polynomial[1:]:
        power = vector.fma(power, fraction, number(coefficient))
    return arith.mulf(power, scale)
