"""Lets the different tests of a file share one compile, as `together` does for one test's cases.

    @compiles(torch.neg, (torch.ones(3),))
    def test_negation(program):
        assert program(torch.ones(3)).tolist() == [-1, -1, -1]

Each such test gets its own entry point, newly loaded. The model is made when the file is imported,
which no seed governs, so it must have no random weights.
"""

import pytest

import tilewright as tw
from together import Together


def compiles(model, args=(), kwargs=None, dynamic_shapes=None):
    """Says what the test's fixture `program` is compiled from, in the terms of `tw.compile`."""
    entry = tw.Entry(model, args, kwargs, dynamic_shapes)
    return pytest.mark.parametrize("entry", [entry], ids=["shared"])


class WholeFile(Together):
    """Puts all of a file's selected tests that have the parameter `entry` into one program."""

    def _items_of_one_program(self, varying):
        neighbours = (each for each in self._item.session.items if each.path == self._item.path)
        return [each for each in neighbours if "entry" in each.fixturenames]
