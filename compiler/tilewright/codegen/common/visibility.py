"""Finds the keys that attention may skip, since its masks hide them from a tile of queries."""

import math
from dataclasses import dataclass
from functools import reduce

from tilewright.analysis.masked_keys import EXTREME, exposed_biases
from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import Loop
from tilewright.mlir import arith, emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.patterns.attention import HIDING, Attention, Hidden, Mask


@dataclass(frozen=True)
class Visibility:
    op: Attention
    point: Point
    rows: Loop
    """The loop over the queries. With a single query, it runs over the heads that share keys."""
    block: int
    """The number of keys that the kernel takes at a time."""
    is_strict: emit.Condition
    """Whether only minus infinity hides a key."""
    sees_all: emit.Condition = False
    """Whether no key may be skipped, whatever the masks say."""

    def end(self, queries: Span, keys: Index, width: int) -> Index:
        """Finds the end of the visible keys. It goes query by query, to read a mask along rows."""

        def extend(row: Index, ends: list[ir.Value]) -> list[ir.Value]:
            rest = Span(Index(ends[0]), keys - Index(ends[0]))
            return [self.through_last(queries.part(row, Index(1)), rest, width).end.value]

        return Index(emit.accumulate(0, queries.length, 1, [Index(0).value], extend)[0])

    def through_last(self, queries: Span, keys: Span, width: int) -> Span:
        """Trims the keys at the end that none of the queries can see, `width` keys at a time."""
        if not self.op.masks or self.sees_all is True:
            return keys
        count = emit.through_last(
            keys.length.ceildiv(width), lambda x: self._is_part_seen(queries, keys, x, width)
        )
        return Span(keys.start, (count * width).min(keys.length))

    def hidden_at_start(self, queries: Span, keys: Span, width: int) -> Index:
        """Counts the first keys that none of the queries can see, as a multiple of `width`."""
        if not self.op.masks or self.sees_all is True:
            return Index(0)
        parts = keys.length.ceildiv(width)
        rest = emit.through_last(
            parts, lambda x: self._is_part_seen(queries, keys, parts - 1 - x, width)
        )
        return (parts - rest) * width

    def _is_part_seen(self, queries: Span, keys: Span, number: Index, width: int) -> ir.Value:
        start, rest = keys.start + number * width, keys.length - number * width
        if math.gcd(self.point.extent(self.op.keys).factor, self.block) % width == 0:
            return self._is_seen(queries, Run(start, width))
        return emit.choose(
            rest < width,
            lambda: self._is_seen(queries, Run(start, width, rest)),
            lambda: self._is_seen(queries, Run(start, width)),
            integer(1),
        )

    def _is_seen(self, queries: Span, run: Run) -> ir.Value:
        def sees(row: Index) -> ir.Value:
            point = self.point.at(self.rows, queries.start + row).at(self.op.keys, run)
            lanes = shown(point, self.op, self.is_strict)
            seen = vectors.any_lane(arith.andi(lanes, run.mask()) if run.is_masked else lanes)
            return seen if self.sees_all is False else arith.ori(seen, self.sees_all)

        if self.point.extent(self.rows).static == 1 or queries.length.static == 1:
            return sees(Index(0))
        return Index(0) < emit.through_last(queries.length, sees)


def shown(point: Point, op: Attention, is_strict: emit.Condition) -> ir.Value:
    """Tests whether all the masks show the keys at the point, or a bias overrides them."""
    seen = reduce(arith.andi, (_shown_by(point, each, is_strict) for each in op.masks))
    biases = (vectors.to_f32(point.vector(each)) for each in exposed_biases(op))
    return reduce(arith.ori, map(is_extreme, biases), seen)


def is_extreme(magnitude: ir.Value) -> ir.Value:
    return arith.cmpf(arith.CmpFPredicate.UGE, magnitude, vectors.constant(EXTREME, magnitude))


def _shown_by(point: Point, mask: Mask, is_strict: emit.Condition) -> ir.Value:
    values = point.vector(mask.operand)
    if mask.hides is Hidden.WHERE_LOW:
        values = vectors.to_f32(values)
        floors = (vectors.constant(each, values) for each in (-math.inf, HIDING))
        return arith.cmpf(arith.CmpFPredicate.UGT, values, arith.select(is_strict, *floors))
    if mask.hides is Hidden.WHERE_TRUE:
        values = arith.xori(values, vectors.constant(1, values))
    return arith.ori(values, point.spread(is_strict)) if mask.may_be_finite else values
