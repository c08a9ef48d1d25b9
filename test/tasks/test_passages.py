"""Where a long recording is cut."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from tilewright_runtime.tasks.speech.passages import split_into_passages

WINDOW = 100


def cuts(breaths, length=600, streams=8):
    voice = SimpleNamespace(breaths=[range(*x) for x in breaths], end=length - 5, length=length)
    passages = list(split_into_passages(voice, WINDOW, streams))
    assert (passages[0].seek, passages[-1].end) == (0, length)
    assert all(one.said < one.end == other.seek for one, other in pairwise(passages))
    return [each.seek for each in passages[1:]]


def test_the_longest_late_breath_ends_a_passage():
    assert cuts([(20, 50), (78, 86), (90, 94), (170, 174)])[0] == 82


def test_without_a_late_breath_the_nearest_one_serves():
    assert cuts([(20, 24), (40, 44), (300, 304), (400, 404)]) == [42, 302, 402]


@pytest.mark.parametrize(
    ("breaths", "options"),
    [([], {}), ([(90, 94)], {"streams": 1}), ([(90, 94)], {"length": 4 * WINDOW})],
)
def test_a_recording_stays_whole_without_breaths_streams_or_many_windows(breaths, options):
    assert cuts(breaths, **options) == []
