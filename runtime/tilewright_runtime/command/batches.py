"""Tells the user how a batch of work is going."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright_runtime.tasks.common import import_extra


@contextmanager
def progress(total: int, unit: str, extra: str) -> Iterator[Any]:
    """Yields a progress bar that only a terminal gets to see."""
    tqdm = import_extra("tqdm", extra).tqdm
    with tqdm(total=total, unit=unit, disable=None, leave=False, dynamic_ncols=True) as bar:
        yield bar


def report(verb: str, kind: str, message: object, bar: Any = None) -> None:
    (bar.write if bar else print)(f"tilewright {verb}: {kind}: {message}", file=sys.stderr)
