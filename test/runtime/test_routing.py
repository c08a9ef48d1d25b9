"""The choice between the calling thread and the pool, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from tilewright_runtime import routing


@pytest.mark.parametrize(
    ("inline_us", "threaded_us", "touched", "winner", "tries_both"),
    [
        (10, 80, 1000, "inline", False),
        (100, 150, 1000, "inline", True),
        (900, 500, 1000, "threaded", True),
        (100, 150, 1 << 30, "inline", True),
        (9000, 5000, 1 << 30, "threaded", False),
    ],
)
@pytest.mark.parametrize("cold_calls", [0, 4])
def test_the_faster_route_wins(
    monkeypatch, inline_us, threaded_us, touched, winner, tries_both, cold_calls
):
    clock, used = [0.0], []

    def runner(name, microseconds):
        def run(_arguments):
            clock[0] += microseconds * 1e-6 * (3 if len(used) < cold_calls else 1)
            used.append(name)

        return run

    monkeypatch.setattr(routing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    route = routing.Route(runner("inline", inline_us), runner("threaded", threaded_us), touched)
    for _ in range(40):
        route.run([])
    assert set(used[24:]) == {winner}
    assert (len(set(used)) == 2) == tries_both
