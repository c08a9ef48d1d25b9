"""The discrete Fourier transform as a linalg operation, for which the CPU has a kernel.

Its source is `[2, ..., lines, length]`: the real parts, and then the imaginary ones. It transforms
each line in the forward direction, and does not normalize. Its body sums the definition.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, repeat, where
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.primitive import in_memory, loop_index, position, read

LONGEST = 1024
"""The kernel's longest line. A line for each lane then fills a quarter of the smallest scratch."""

LARGEST_PRIME = 31
"""The largest prime factor of a line's length. A butterfly's code grows with its radix squared."""

# The largest composite radix. The inputs of a larger butterfly would not fit the registers.
_RADIX = 8


@dataclass(frozen=True)
class Fourier:
    op: ir.Operation
    source: ir.Value
    roots: ir.Value
    """A `[length, 2]` table of the powers of the primitive root of unity."""
    is_transposed: bool
    """Whether the result has the frequencies before the lines."""

    @property
    def length(self) -> int:
        return self.roots.type.shape[0]


def as_fourier(op: ir.Operation) -> Fourier | None:
    if tags.FOURIER not in op.attributes:
        return None
    source, _, roots, _ = (each.operands[0] for each in ops.walk(op, "tensor.extract"))
    return Fourier(op, source, roots, attributes.get(op, tags.FOURIER)["transposed"])


def radices(length: int) -> list[int]:
    """Factors a length into the fewest butterflies that fit the registers, of about equal size."""
    primes = sorted(sympy.factorint(length, multiple=True), reverse=True)
    for count in range(1, len(primes) + 1):
        factors = [1] * count
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(each <= _RADIX or each in primes for each in factors):
            return factors
    return [1]


def build_fourier(source: ir.Value, roots: ir.Value, is_transposed: bool) -> ir.Value:
    result = _stage(source, roots, 1, roots.type.shape[0], is_transposed, is_unrolled=False)
    attributes.put(result.owner, tags.FOURIER, {"transposed": is_transposed})
    return result


def in_stages(op: Fourier) -> ir.Value:
    """Builds the same transform from Stockham's stages, each of which is elementwise."""
    result, factors = op.source, radices(op.length)
    for at, radix in enumerate(factors):
        is_transposed = op.is_transposed and at == len(factors) - 1
        result = _stage(result, op.roots, math.prod(factors[:at]), radix, is_transposed, True)
    return result


def _stage(
    source: ir.Value, roots: ir.Value, done: int, radix: int, is_transposed: bool, is_unrolled: bool
) -> ir.Value:
    """Builds one Stockham stage, which combines `radix` transforms of length `done` into one."""
    source, (*outer, lines, length) = in_memory(source), range(source.type.rank)
    order = [*outer, length, lines] if is_transposed else [*outer, lines, length]
    size, element = roots.type.shape[0], tensors.element_type(source)
    groups = size // (done * radix)

    def pair(
        tensor: ir.Value, before: Sequence[ir.Value], after: Sequence[ir.Value]
    ) -> list[Scalar]:
        return [read(tensor, [*before, Index(part).value, *after]) for part in (0, 1)]

    def compute(_old: ir.Value) -> ir.Value:
        line = [loop_index(order.index(axis)) for axis in (*outer[1:], lines)]
        group = position(order.index(length)) / (done * radix)
        frequency = position(order.index(length)) % (done * radix)

        is_real = position(0).equals(0)

        def add(term: Scalar, total: Scalar) -> list[Scalar]:
            at = ((group + term * groups) * done + frequency % done).to_index().value
            a, b = pair(source, [], [*line, at])
            c, d = pair(roots, [(term * frequency * groups % size).to_index().value], [])
            return [total + where(is_real, a * c - b * d, a * d + b * c)]

        totals = [Scalar(tensors.zero(element))]
        for term in range(radix) if is_unrolled else []:
            totals = add(group.like(term), *totals)
        return (totals if is_unrolled else repeat(radix, totals, add))[0].value

    blank = tensors.empty([tensors.size(source, axis) for axis in order], element)
    return generic([], Operand(blank, tuple(range(len(order)))), compute)
