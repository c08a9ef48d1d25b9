"""Seeded random einsums."""

import math
from dataclasses import dataclass

import torch

from support import DYNAMIC

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 48, 49, 64, 65, 97, 128, 131]
BLOCKED_SIZES = [257, 521, 1031, 1600, 2053, 4099]
MAX_ELEMENTS = 5_000_000
FLOATS = [torch.float32, torch.float32, torch.float16, torch.bfloat16]


@dataclass
class Case:
    lhs: str
    rhs: str
    result: str
    dtypes: list
    sizes: dict
    dynamic: set
    constant: int | None
    """The position of the operand that is a weight, if one is."""
    has_bias: bool

    @property
    def terms(self):
        return [self.lhs, self.rhs, *([self.result[-1:]] if self.has_bias else [])]

    def compute(self, a, b, *bias):
        sums = torch.einsum(f"{self.lhs},{self.rhs}->{self.result}", a, b)
        return sums + bias[0] if bias else sums

    def operands(self, sizes):
        shapes = [[sizes[label] for label in term] for term in self.terms]
        return [
            torch.randn(shape).to(dtype) for shape, dtype in zip(shapes, self.dtypes, strict=False)
        ]


def draw_sizes(rng, terms, fixed, max_work):
    while True:
        sizes = {
            label: rng.choice(rng.choice([SIZES, SIZES, BLOCKED_SIZES]))
            for label in sorted(set("".join(terms)))
        } | fixed
        volumes = [math.prod(sizes[label] for label in term) for term in terms]
        if math.prod(sizes.values()) <= max_work and max(volumes) <= MAX_ELEMENTS:
            return sizes


def draw_case(rng, max_work):
    def labels(letters, counts):
        return letters[: rng.choice(counts)]

    def arranged(*roles):
        """Orders an operand's axes: mostly as a matrix or its transpose, sometimes at random."""
        batch, *matrix = roles
        plain = batch + "".join(rng.sample(matrix, 2))
        return "".join(rng.sample(plain, len(plain))) if rng.random() < 0.25 else plain

    batch, k = labels("bc", [0, 0, 0, 1, 1, 2]), labels("kl", [1, 1, 1, 2])
    m, n = labels("mi", [0, 1, 1, 1, 1, 2]), labels("nj", [0, 1, 1, 1, 1, 2])
    terms = [arranged(batch, m, k), arranged(batch, n, k), arranged(batch, m, n)]
    constant = rng.choice([None, None, None, 1, 1, 0])
    free = [each for each in batch + m + n + k if constant is None or each not in terms[constant]]
    sizes = draw_sizes(rng, terms, {}, max_work)
    dynamic = {label for label in free if sizes[label] > 1 and rng.random() < 0.4}
    dtypes = [rng.choice(FLOATS) for _ in range(3)]
    return Case(*terms, dtypes, sizes, dynamic, constant, rng.random() < 0.4)


class Einsum:
    """A case as a function of the operands that are not weights."""

    def __init__(self, case):
        self.case, self._operands = case, case.operands(case.sizes)
        self.passed = [at for at in range(len(self._operands)) if at != case.constant]
        self.examples = [self._operands[at] for at in self.passed]
        self.dynamic_shapes = [
            {axis: DYNAMIC for axis, label in enumerate(case.terms[at]) if label in case.dynamic}
            for at in self.passed
        ]

    def with_weight(self, arguments):
        given = dict(zip(self.passed, arguments, strict=True))
        return [given.get(at, example) for at, example in enumerate(self._operands)]

    def in_float32(self, *arguments):
        return self.case.compute(*(each.float() for each in self.with_weight(arguments)))
