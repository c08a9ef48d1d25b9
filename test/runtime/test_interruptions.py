"""What Ctrl-C, a failed call and a signal handler do to a program."""

import copy
import math
import signal

import numpy as np
import pytest

import tilewright as tw
from support import ROOT
from tilewright_runtime import tensors
from tilewright_runtime.backends import limits
from tilewright_runtime.system import cpu

ROW = np.array([[1, 2]], np.float32)
# These keep rows in their state, and return the sum of the rows.
NATIVE, THROUGH_IREE = "format7.vmfb", f"format4-{cpu.host_architecture()}.vmfb"


def after_each_run(program, action):
    """Stands for a signal that arrives as native code returns. Returns a function to undo it."""
    run = program._runner.run
    program._runner.run = lambda *arguments: (run(*arguments), action())[0]
    return lambda: vars(program._runner).pop("run")


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture(params=[NATIVE, THROUGH_IREE])
def rows(request):
    return tw.load(ROOT / "test/fixtures" / request.param)


def test_an_interrupted_call_is_followed_by_refusals_until_reset(rows):
    undo = after_each_run(rows, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        rows(np.array([0]), ROW)
    undo()
    assert rows.needs_reset
    for use in (lambda: rows(np.array([1]), ROW), lambda: copy.deepcopy(rows)) * 2:
        with pytest.raises(tw.RunError, match=r"call reset\(\) first"):
            use()
    rows.reset()
    assert copy.deepcopy(rows)(np.array([1]), ROW).tolist() == [1, 2]


def test_a_call_that_fails_a_check_needs_no_reset(rows, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(tw.RunError, match="GB of memory"):
        patch.setattr(limits, "SURELY_FREE_BYTES", 0)
        patch.setattr(limits, "available_bytes", lambda: 0)
        rows(np.array([0]), np.ones((1, 4), np.float32)[:, ::2])
    rows(np.array([0]), ROW)
    for error, at in ((tw.RunError, np.array([3])), (tw.ArgumentError, np.array([0.5]))):
        with pytest.raises(error):
            rows(at, ROW * 9)
    assert copy.deepcopy(rows)(np.array([1]), ROW).tolist() == [2, 4]


@pytest.mark.slow
def test_changed_arguments_are_written_all_or_none(assorted, monkeypatch):
    program = assorted["add_in_place"]
    a, b, overwrite = np.zeros(3, np.float32), np.zeros(3, np.float32), tensors.overwrite

    def interrupted_once(*arguments):
        monkeypatch.undo()
        overwrite(*arguments)
        press_ctrl_c()

    monkeypatch.setattr(tensors, "overwrite", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        program(a, b)
    assert (a.tolist(), b.tolist()) == ([1] * 3, [2] * 3)
    assert program(a, b)[1].tolist() == [4] * 3


def outcomes_in_a_handler(uses):
    """Raises a signal whose handler tries each use, and returns what each gave or raised."""
    outcomes = []

    def handler(*_):
        for use in uses:
            try:
                outcomes.append(use())
            except tw.UsageError as error:
                outcomes.append(error)

    earlier = signal.signal(signal.SIGUSR1, handler)
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)
    return outcomes


def assert_refused(outcomes, count):
    assert ["signal handler" in str(each) for each in outcomes] == [True] * count


def test_a_handler_cannot_use_a_program_whose_lock_its_thread_holds(rows):
    uses = [lambda: rows(np.array([1]), ROW), rows.reset, lambda: rows.seed(1)]
    outcomes = []
    undo = after_each_run(rows, lambda: outcomes.extend(outcomes_in_a_handler(uses)))
    assert rows(np.array([0]), ROW).tolist() == [1, 2]
    undo()
    assert_refused(outcomes, len(uses))
    assert rows(np.array([1]), ROW).tolist() == [2, 4]


@pytest.mark.slow
def test_a_handler_inside_native_code_can_use_only_other_programs(
    assorted, product_file, monkeypatch
):
    """The library calls back into Python before a large allocation, with its mutex held."""
    program, other, x, outcomes = assorted, tw.load(product_file), np.ones(3, np.float32), []
    uses = [lambda: program["outer"](x), lambda: program["large_inside"](x), program.reset]
    uses += [lambda: copy.deepcopy(program)]
    uses += [lambda: other(np.ones((1, 96), np.float32), np.ones((80, 96), np.float16))]
    for use in uses:
        use()

    def available_bytes():
        outcomes.extend(outcomes_in_a_handler(uses))
        return math.inf

    monkeypatch.setattr(limits, "available_bytes", available_bytes)
    assert program["outer"](np.full(4200, 2, np.float32)).min() == 4
    assert (outcomes.pop() == 96).all()
    assert_refused(outcomes, len(uses) - 1)
    assert program["outer"](-x).tolist() == [[1] * 3] * 3
