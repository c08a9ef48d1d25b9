"""Tells the user how a batch of work is going."""

import sys
from typing import Any

from tilewright_runtime.tasks.common import import_extra


def progress(total: int, unit: str, extra: str) -> Any:
    """Returns a progress bar for a `with` statement. Only a terminal gets to see it."""
    tqdm = import_extra("tqdm", extra).tqdm
    return tqdm(total=total, unit=unit, disable=None, leave=False, dynamic_ncols=True)


def report(verb: str, kind: str, message: object, bar: Any = None) -> None:
    (bar.write if bar else print)(f"tilewright {verb}: {kind}: {message}", file=sys.stderr)
