"""Four neighbouring elements of any tensor, which is what a thread loads and stores at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Run
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import Loop
from tilewright.mlir import arith, emit, ir, tensors, vector
from tilewright.mlir.emit import Index
from tilewright.targets.gpus import QUAD

Known = Mapping[ir.Value, ir.Value]


@dataclass(frozen=True)
class Quad:
    """Four indices of a loop from `start`, a multiple of 4. Some or all may lie past its end."""

    point: Point
    loop: Loop
    start: Index

    @property
    def is_whole(self) -> bool:
        """Whether the quad lies within one row of the innermost axis, and so can be a vector."""
        return bool(self.loop) and self.point.sizes[self.loop[-1]].factor % QUAD == 0

    def gather(self, compute: Callable[[Point], ir.Value], known: Known | None = None) -> ir.Value:
        """Computes a quad, given the quads in `known`. Lanes past the end repeat earlier ones."""
        length, known = self.point.length(self.loop), known or {}
        if self.is_whole:
            point = self._vector_at(self.start.min(length - QUAD)).knowing(known)
            return point.spread(compute(point))
        lanes = []
        for lane in range(QUAD):
            point = self.point.at(self.loop, (self.start + lane).min(length - 1))
            own = {tensor: vector.extract(quad, [], [lane]) for tensor, quad in known.items()}
            lanes.append(compute(point.knowing(own)))
        return vector.from_elements(vectors.vector_of(QUAD, lanes[0].type), lanes)

    def visit(self, known: Known) -> Iterator[Point]:
        """Loops over what lies before the end: the whole quad, or one lane after the other."""
        length = self.point.length(self.loop)
        for _ in emit.when(self.start < length):
            if self.is_whole:
                yield self._vector_at(self.start).knowing(known)
                continue
            for lane in emit.loop(0, (length - self.start).min(QUAD)):
                own = {tensor: pick(vectors.lanes_of(x), lane) for tensor, x in known.items()}
                yield self.point.at(self.loop, self.start + lane).knowing(own)

    def filled(self, values: ir.Value, filling: float) -> ir.Value:
        """Replaces the lanes past the loop's end by `filling`."""
        length = self.point.length(self.loop)
        if self.is_whole:
            return either(self.start < length, values, vectors.constant(filling, values))
        lanes = [
            either(self.start + at < length, each, vectors.constant(filling, each))
            for at, each in enumerate(vectors.lanes_of(values))
        ]
        return vector.from_elements(values.type, lanes)

    def _vector_at(self, start: Index) -> Point:
        *outer, inner = self.loop
        if not outer:
            return self.point.at(self.loop, Run(start, QUAD))
        size = self.point.length((inner,))
        return self.point.at(tuple(outer), start // size).at((inner,), Run(start % size, QUAD))


def either(condition: emit.Condition, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return arith.select(condition, then, otherwise)


def pick(values: Sequence[ir.Value], index: Index) -> ir.Value:
    """Indexes registers by a chain of selections, which lets an epilogue's loop stay rolled."""
    chosen = values[0]
    for at, each in enumerate(values[1:], 1):
        chosen = either(index.equals(at), each, chosen)
    return chosen


def zero_quad(element: ir.Type | None = None) -> ir.Value:
    """Returns a quad of zeros, of f32 by default."""
    return vectors.zeros(QUAD, element or ir.F32Type.get())


def add(a: ir.Value, b: ir.Value) -> ir.Value:
    """Adds accumulators, which are f32 or i32."""
    return (arith.addi if _are_integers(a) else arith.addf)(a, b)


def transposed(quads: Sequence[ir.Value]) -> list[ir.Value]:
    """Transposes four quads. This is free, since a thread's vector is a group of registers."""
    columns = zip(*map(vectors.lanes_of, quads), strict=True)
    return [vector.from_elements(quads[0].type, each) for each in columns]


def add_outer_products(total: ir.Value, left: ir.Value, right: Sequence[ir.Value]) -> ir.Value:
    """Adds four steps of K: `left` has a factor for each, and `right` a quad of columns."""
    for factor, columns in zip(vectors.lanes_of(left), right, strict=True):
        factors = vectors.splat(factor, QUAD)
        if _are_integers(total):
            total = arith.addi(arith.muli(factors, columns), total)
        else:
            total = vector.fma(factors, columns, total)
    return total


def _are_integers(values: ir.Value) -> bool:
    return isinstance(tensors.element_type(values), ir.IntegerType)
