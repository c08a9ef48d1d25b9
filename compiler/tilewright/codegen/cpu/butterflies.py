"""Short Fourier transforms as straight code. Each lane of a vector has a transform of its own."""

from __future__ import annotations

import cmath
import math as host
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import sympy

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, math


@dataclass(frozen=True)
class Complex:
    real: ir.Value
    imaginary: ir.Value

    @property
    def parts(self) -> tuple[ir.Value, ir.Value]:
        return self.real, self.imaginary

    def __add__(self, other: Complex) -> Complex:
        return Complex(*map(arith.addf, self.parts, other.parts))

    def __sub__(self, other: Complex) -> Complex:
        return Complex(*map(arith.subf, self.parts, other.parts))

    def __mul__(self, other: Complex) -> Complex:
        (a, b), (c, d) = self.parts, other.parts
        return Complex(
            math.fma(a, c, arith.negf(arith.mulf(b, d))), math.fma(a, d, arith.mulf(b, c))
        )

    def scaled(self, factor: float, plus: Complex | None = None) -> Complex:
        factors = [vectors.constant(factor, self.real)] * 2
        if plus is None:
            return Complex(*map(arith.mulf, self.parts, factors))
        return Complex(*map(math.fma, self.parts, factors, plus.parts))

    def turned(self, steps: int, order: int) -> Complex:
        """Multiplies by a power of the forward root of unity. A quarter turn costs nothing."""
        if 4 * steps % order:
            root = cmath.exp(-2j * host.pi * steps / order)
            return self * Complex(*(vectors.constant(x, self.real) for x in (root.real, root.imag)))
        quarters = range(4 * steps // order % 4)
        return reduce(lambda z, _: Complex(z.imaginary, arith.negf(z.real)), quarters, self)


def butterfly(inputs: Sequence[Complex]) -> list[Complex]:
    """Transforms a few elements, by Cooley and Tukey's method down to primes."""
    size = len(inputs)
    if size <= 2:
        return [inputs[0] + inputs[1], inputs[0] - inputs[1]] if size == 2 else list(inputs)
    if (radix := min(sympy.primefactors(size))) == size:
        return _of_prime(inputs)
    parts = [butterfly(inputs[first::radix]) for first in range(radix)]
    columns = [
        butterfly([part[k].turned(first * k, size) for first, part in enumerate(parts)])
        for k in range(size // radix)
    ]
    return [column[row] for row in range(radix) for column in columns]


def _of_prime(inputs: Sequence[Complex]) -> list[Complex]:
    """Transforms a prime number of elements. Opposite frequencies share their products."""
    size, first, half = len(inputs), inputs[0], range(1, len(inputs) // 2 + 1)
    sums = [inputs[j] + inputs[-j] for j in half]
    differences = [inputs[j] - inputs[-j] for j in half]
    results = [reduce(Complex.__add__, sums, first)] * size
    for k in half:
        even, odd = first, None
        for j, total, difference in zip(half, sums, differences, strict=True):
            angle = 2 * host.pi * (j * k % size) / size
            even, odd = total.scaled(host.cos(angle), even), difference.scaled(host.sin(angle), odd)
        assert odd is not None
        results[k], results[-k] = even + odd.turned(1, 4), even - odd.turned(1, 4)
    return results
