"""Seeded random einsums against float64. `--seeds FIRST:END` runs more of them."""

import math
import random
from dataclasses import dataclass

import pytest
import torch

import tilewright as tw
from support import DYNAMIC, fenced, require_target, vulkan_with

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 48, 49, 64, 65, 97, 128, 131]
BLOCKED_SIZES = [257, 521, 1031, 1600, 2053, 4099]
MAX_WORK, MAX_SOFTWARE_WORK = 300_000_000, 10_000_000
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
    """Which operand is a weight."""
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
        """Mostly as whole matrices, transposed or not; sometimes with the axes in any order."""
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


@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
def test_random_einsum(seed, target):
    require_target(target)
    check_random_einsum(random.Random(f"{seed} {target}"), target, MAX_WORK)


def test_random_einsum_on_a_gpu(gpu_seed, vulkan):
    """With few cores, small problems reach the largest tiles."""
    with vulkan_with(cores=1 + gpu_seed % 2 * 99):
        check_random_einsum(random.Random(gpu_seed), vulkan, MAX_SOFTWARE_WORK)


def check_random_einsum(rng, target, max_work):
    case = draw_case(rng, max_work)
    print(case)
    examples = case.operands(case.sizes)
    passed = [position for position in range(len(examples)) if position != case.constant]

    def with_weight(arguments):
        given = dict(zip(passed, arguments, strict=True))
        return [given.get(position, example) for position, example in enumerate(examples)]

    program = tw.compile(
        lambda *arguments: case.compute(*(each.float() for each in with_weight(arguments))),
        [examples[position] for position in passed],
        dynamic_shapes=[
            {
                axis: DYNAMIC
                for axis, label in enumerate(case.terms[position])
                if label in case.dynamic
            }
            for position in passed
        ],
        target=target,
    )

    static = {label: size for label, size in case.sizes.items() if label not in case.dynamic}
    trials = [case.sizes]
    for label in sorted(case.dynamic):
        terms = [case.lhs, case.rhs, case.result]
        trials += [draw_sizes(rng, terms, static, max_work) for _ in range(3)]
        trials += [case.sizes | {label: 0}, case.sizes | {label: 1}]
    for sizes in trials:
        operands = case.operands(sizes)
        arguments = [fenced(operands[position]) for position in passed]
        exact = [each.double() for each in with_weight(arguments)]
        result, expected = program(*arguments), case.compute(*exact)
        assert (result.dtype, result.shape) == (torch.float32, expected.shape), sizes
        # Rounding errors are proportional to the size of the terms, not to that of their sum.
        bound = 2e-6 * case.compute(*(each.abs() for each in exact))
        assert ((result - expected).abs() <= bound).all(), sizes
