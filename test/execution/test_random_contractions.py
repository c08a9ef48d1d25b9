"""Seeded random einsums against float64. `--seeds FIRST:END` runs more of them."""

import random

import pytest
import torch

import tilewright as tw
from einsums import Einsum, draw_case, draw_sizes
from support import fenced, gpu_with, require_target
from together import Case

MAX_WORK, MAX_SOFTWARE_WORK = 300_000_000, 10_000_000


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
def test_random_einsum(seed, target, together):
    require_target(target)

    def entry(seed):
        return entry_of(draw_case(random.Random(f"{seed} {target}"), MAX_WORK))

    check_einsum(together(entry, target=target), random.Random(f"{seed} {target}"), MAX_WORK)


@pytest.mark.slow
def test_random_einsum_on_a_gpu(sparse_seed, vulkan):
    """With few cores, small problems reach the largest tiles."""
    entry = entry_of(draw_case(random.Random(sparse_seed), MAX_SOFTWARE_WORK))
    with gpu_with(vulkan, cores=1 + sparse_seed % 2 * 99):
        program = tw.compile({"main": entry}, target=vulkan)
    check_einsum(Case(program, entry), random.Random(sparse_seed), MAX_SOFTWARE_WORK)


def entry_of(case):
    einsum = Einsum(case)
    return tw.Entry(einsum.in_float32, einsum.examples, None, einsum.dynamic_shapes)


def check_einsum(compiled, rng, max_work):
    """Draws the compiled case again from `rng`, and then further sizes at which to call it."""
    program, einsum = compiled.program, compiled.entry.model.__self__
    print(case := draw_case(rng, max_work))
    static = {label: size for label, size in case.sizes.items() if label not in case.dynamic}
    trials = [case.sizes]
    for label in sorted(case.dynamic):
        terms = [case.lhs, case.rhs, case.result]
        trials += [draw_sizes(rng, terms, static, max_work) for _ in range(3)]
        trials += [case.sizes | {label: 0}, case.sizes | {label: 1}]
    for sizes in trials:
        operands = case.operands(sizes)
        arguments = [fenced(operands[position]) for position in einsum.passed]
        exact = [each.double() for each in einsum.with_weight(arguments)]
        result, expected = program(*arguments), case.compute(*exact)
        assert (result.dtype, result.shape) == (torch.float32, expected.shape), sizes
        # Rounding errors are proportional to the size of the terms, not to that of their sum.
        bound = 2e-6 * case.compute(*(each.abs() for each in exact))
        assert ((result - expected).abs() <= bound).all(), sizes
