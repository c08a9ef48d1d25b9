"""Seeded random programs beside eager PyTorch. `--seeds FIRST:END` runs more of them."""

import pytest
from programs import generate
from samples import assert_close

import tilewright as tw
from tilewright.frontend.export import export


def test_random_program(seed):
    case = generate(seed)
    print(case.source, *([(x.dtype, [*x.shape]) for x in call] for call in case.calls), sep="\n")
    try:
        exported = export(case.function, case.calls[0], {}, case.dynamic_shapes)
    except tw.CompileError:
        pytest.skip("torch.export declines it")
    program = tw.compile(exported)
    for call in case.calls:
        arguments = [each.clone() for each in call]
        try:
            results = program(*arguments)
        except tw.ArgumentError:
            assert call is not case.calls[0]  # a guard may only exclude other sizes
            continue
        for result, eager in zip(
            [*results, *arguments], [*case.function(*call), *call], strict=True
        ):
            assert_close(result, eager)
