"""A search space of a few schedules, some of which go wrong. The tuner's children import it."""

import contextlib
import os
import time
from dataclasses import replace
from unittest import mock

from tilewright.codegen.cpu import multipliers
from tilewright.tuning import harness
from tilewright.tuning.pairs import Pairs

CRASHES, HANGS, IS_WRONG, IS_FAST = (
    {"unroll": 1},
    {"unroll": 2},
    {"unroll": 8},
    {"lines_ahead": 0},
)


def only(*changes):
    """Stands for `ContractionSpace.changes`."""
    return lambda space, _plan, _setting: [("fault", replace(space.default, **x)) for x in changes]


class FaultyHarness(harness.Harness):
    def build(self, schedule, output):
        def has(change):
            return change.items() <= schedule.items()

        if has(CRASHES):
            os.abort()
        if has(HANGS):
            output.write_text("hangs")
            return
        forgetful = mock.patch.object(multipliers.Multiplier, "add", lambda _, a, b, *rest: b)
        with forgetful if has(IS_WRONG) else contextlib.nullcontext():
            super().build(schedule, output)

    def measure(self, path, *settings):
        """Whatever passes the check of its answer is twice as fast as the default."""
        if path.read_bytes() == b"hangs":
            time.sleep(1000)
        with mock.patch.object(harness, "_MOST_SECONDS", 0):  # the times need no precision
            times = super().measure(path, *settings).rival_times
        return Pairs([each / 2 for each in times], times)
