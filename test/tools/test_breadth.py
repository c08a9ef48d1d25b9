"""The benchmark of many kinds of programs. No time is asserted."""

from functools import partial

import pytest

import breadth


def test_it_has_forty_programs_at_two_sizes_and_some_are_dynamic():
    cases = breadth.PROGRAMS.values()
    assert len(cases) >= 40
    assert all(small < large for small, large in (each.sizes for each in cases))
    assert any(each.dynamic for each in cases)


def test_the_worst_ratio_comes_first(capsys):
    def result(name, seconds):
        return breadth.Result(name, 8, False, {breadth.OURS: 1, "a": seconds, "b": 100}, 1)

    breadth.report("programs", [result("fast", 8), result("slow", 0.5)])
    printed = capsys.readouterr().out
    assert printed.index("slow") < printed.index("| fast ")
    assert "Geometric mean 2.00, worst 0.50." in printed


@pytest.mark.slow
def test_one_dynamic_build_is_checked_and_raced_at_both_sizes():
    def eager(function, arguments):
        return {"eager": partial(function, *arguments)}

    case = breadth.PROGRAMS["box_overlaps"]
    results = list(breadth.measure("box_overlaps", case, eager, rounds=1))
    assert [(each.size, each.peer) for each in results] == [(size, "eager") for size in case.sizes]
