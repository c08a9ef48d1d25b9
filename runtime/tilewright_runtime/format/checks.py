"""Lets one piece of logic check the sizes of a call both in Python and in generated code.

`Signature.check_sizes` and `limits.check_counts` state the rules over a `Checker`. The runtime runs
them on integers, and a broken rule raises. The compiler runs them on values in the IR, and each
rule becomes a branch in the host code, which an exported library needs since it has no Python.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.format import sizes

NUMBER, COUNT = "\0", "\1"
"""The placeholders for a value in a message. Python groups the digits of a count."""


@dataclass(frozen=True)
class Checker:
    interpreter: sizes.Interpreter
    require: Callable[..., None]
    """Takes a condition, a message and the message's values. Refuses the call unless it holds."""
    most_values: int | None = None
    """The most values that one message can have, if there is a limit."""


def _raise_unless(holds: bool, text: str, *values: Any) -> None:
    if not holds:
        rest, styles = iter(values), {NUMBER: "", COUNT: ","}
        raise ArgumentError(re.sub("[\0\1]", lambda x: format(next(rest, 0), styles[x[0]]), text))


IN_PYTHON = Checker(sizes.PYTHON, _raise_unless)
