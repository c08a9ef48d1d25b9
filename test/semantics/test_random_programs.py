"""Seeded random programs beside eager PyTorch. `--seeds FIRST:END` runs more of them."""

import re

import mutations
import pytest
import torch
from programs import generate
from samples import assert_close

import tilewright as tw
from arena import assert_memory_is_flat
from tilewright.frontend.export import export


def allows(exported, call):
    """Whether the sizes pass the guards that PyTorch recorded, by PyTorch's own check."""
    try:
        exported.module()(*(each.clone() for each in call))
    except (AssertionError, RuntimeError):
        return False
    return True


def test_random_program(seed):
    case = generate(seed)
    print(case.source, *([(x.dtype, [*x.shape]) for x in call] for call in case.calls), sep="\n")
    try:
        exported = export(case.function, case.calls[0], {}, case.dynamic_shapes)
    except tw.CompileError:
        pytest.skip("torch.export declines it")
    program = tw.compile(exported)
    for call in case.calls:
        arguments, originals = ([each.clone() for each in call] for _ in range(2))
        if not allows(exported, call):
            with pytest.raises(tw.ArgumentError):
                program(*arguments)
            continue
        results = program(*arguments)
        for result, eager in zip(
            [*results, *arguments], [*case.function(*call), *call], strict=True
        ):
            assert_close(result, eager)
        assert_memory_is_flat(program, *originals)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:mutations", "error:The use of `x.T`")
def test_random_writes_through_aliases(seed):
    print(source := mutations.generate(seed))
    try:
        program = tw.compile(mutations.build(source), mutations.calls(seed)[0])
    except tw.CompileError as error:
        assert re.search("memory that it shares with|Could not guard on data", str(error))
        pytest.skip(f"it is refused: {error}")
    expected = mutations.outcomes(mutations.build(source), seed)
    torch.testing.assert_close(mutations.outcomes(program, seed), expected, rtol=0, atol=0)
    assert_memory_is_flat(program, *mutations.calls(seed)[0])
