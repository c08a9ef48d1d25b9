"""The entry points of a program, as a user names them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.analysis.affinities import SYMBOLS
from tilewright_runtime import UsageError
from tilewright_runtime.format.signature import INITIAL_STATE

_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,99}")
# The compiled module already has symbols with these names.
_RESERVED = (INITIAL_STATE, *SYMBOLS.values())


@dataclass(frozen=True)
class Entry:
    """One of a program's entry points. The fields mean the same as the arguments of `compile`.

    Entries share the weights and the state that their models share.
    """

    model: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            kind = type(self.model).__name__
            raise UsageError(f"expected a function, a method or an nn.Module, got {kind}")
        if not isinstance(self.args, tuple | list):
            raise UsageError(
                f"args must be a tuple of example arguments, got {type(self.args).__name__}; "
                "for one argument write (x,)"
            )


def check_entries(entries: Mapping[Any, Any]) -> None:
    if not entries:
        raise UsageError("a program needs an entry point, as in {'main': Entry(model, args)}")
    for name, entry in entries.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UsageError(
                f"{name!r:.120} cannot name an entry point; use a letter, and then up to 99 "
                "letters, digits and underscores"
            )
        if name in _RESERVED:
            raise UsageError(f"the name {name!r} is reserved; give the entry point another")
        if not isinstance(entry, Entry):
            kind = type(entry).__name__
            raise UsageError(f"expected Entry(model, args) for {name!r}, got {kind}")
