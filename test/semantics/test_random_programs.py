"""Seeded random programs beside eager PyTorch. `--seeds FIRST:END` runs more of them."""

import re

import mutations
import pytest
import torch
from programs import generate
from samples import assert_close, torch_exports

import tilewright as tw
from arena import assert_memory_is_flat
from tilewright.frontend.export import export

pytestmark = pytest.mark.slow


def allows(exported, call):
    """Whether the sizes pass the guards that PyTorch recorded, by PyTorch's own check."""
    try:
        exported.module()(*(each.clone() for each in call))
    except (AssertionError, RuntimeError):
        return False
    return True


def draws(seed):
    """Returns the seed, and others to try if what it generates cannot be exported."""
    return [seed + (attempt << 32) for attempt in range(10)]


def exportable_program(seed):
    for case in map(generate, draws(seed)):
        shapes = [[(x.dtype, [*x.shape]) for x in call] for call in case.calls]
        print(case.source, *shapes, sep="\n")
        try:
            return case, export(case.function, case.calls[0], {}, case.dynamic_shapes)
        except tw.CompileError:
            if torch_exports(case.function, case.calls[0], case.dynamic_shapes):
                raise
    raise AssertionError("torch.export declines every program")


def test_random_program(seed):
    case, exported = exportable_program(seed)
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


def test_a_failure_of_our_export_is_not_blamed_on_pytorch(monkeypatch):
    def refuse(*_):
        raise tw.CompileError("planted")

    monkeypatch.setattr("tilewright.frontend.export.export_entries", refuse)
    with pytest.raises(tw.CompileError, match="planted"):
        exportable_program(1)


def must_be_refused(source, args, error):
    """Tells whether the source has what the error blames, or else `torch.export` declines it."""
    if found := re.search(r"a call binds '(\S+)' anew, and writes to memory that it", str(error)):
        return f" m.{found[1]} = " in source
    is_exports = "Could not guard on data" in str(error)
    return is_exports and not torch_exports(mutations.build(source), args)


def compilable_writes(seed):
    args = mutations.calls(seed)[0]
    for source in map(mutations.generate, draws(seed)):
        print(source)
        try:
            return source, tw.compile(mutations.build(source), args)
        except tw.CompileError as error:
            if not must_be_refused(source, args, error):
                raise
    raise AssertionError("every program is refused")


@pytest.mark.filterwarnings("error::UserWarning:mutations", "error:The use of `x.T`")
def test_random_writes_through_aliases(seed):
    source, program = compilable_writes(seed)
    expected = mutations.outcomes(mutations.build(source), seed)
    torch.testing.assert_close(mutations.outcomes(program, seed), expected, rtol=0, atol=0)
    assert_memory_is_flat(program, *mutations.calls(seed)[0])
