"""Finds the branches on a size that export takes without recording a guard.

Export assumes that a dynamic size is at least 2. It takes `if rows > 1` for granted, so the trace
would run the wrong arm for one row. Each comparison that it decided in this way becomes a guard.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.frames import is_framework

COMPARISONS = "tilewright_comparisons"
"""The key of a graph's `meta` that lists its `Comparison`s. Programs exported elsewhere lack it."""

_RELATIONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
# The helpers with which every model of transformers builds its masks and calls attention. For one
# token or one row they only leave out a mask that hides nothing, or a broadcast that adds nothing.
_SHORTCUTS = (
    "/transformers/masking_utils.py",
    "/transformers/modeling_attn_mask_utils.py",
    "/transformers/integrations/sdpa_attention.py",
)


@dataclass(frozen=True)
class Comparison:
    relation: Callable[[Any, Any], Any]
    operands: tuple[Any, Any]
    outcome: bool


def may_change_answers(file: str) -> bool:
    """Tells whether the two arms of a branch on a size in this file may give different answers."""
    return not is_framework(file) and not file.endswith(_SHORTCUTS)


@contextlib.contextmanager
def watch_comparisons() -> Iterator[list[Comparison]]:
    """Yields a list that collects the model's comparisons whose outcome export takes as known."""
    seen: list[Comparison] = []

    def note(name: str, a: Any, b: Any, result: Any) -> None:
        if isinstance(b, _NUMBERS) and may_change_answers(sys._getframe(2).f_code.co_filename):
            seen.extend(
                Comparison(getattr(operator, name), (a, b), outcome)
                for outcome, holds in ((True, result), (False, torch.sym_not(result)))
                if statically_known_true(holds)
            )

    def watched(kind: type) -> contextlib.AbstractContextManager[object]:
        originals = {name: getattr(kind, name) for name in (*_RELATIONS, "__bool__")}

        def relation(name: str) -> Callable[[Any, Any], Any]:
            def compare(a: Any, b: Any) -> Any:
                if (result := originals[name](a, b)) is not NotImplemented:
                    note(name, a, b, result)
                return result

            return compare

        def is_nonzero(a: Any) -> bool:
            note("__ne__", a, 0, originals["__ne__"](a, 0))
            return originals["__bool__"](a)

        methods: dict[str, Any] = {name: relation(name) for name in _RELATIONS}
        return mock.patch.multiple(kind, __bool__=is_nonzero, **methods)

    with watched(torch.SymInt), watched(torch.SymFloat):
        yield seen
