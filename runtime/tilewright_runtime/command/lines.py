"""Reads a file with a text on each line, in bounded memory."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from tilewright_runtime import UsageError

# A byte that is not UTF-8 is read as a surrogate. UTF-16 has a zero in each ASCII character.
_NO_TEXT = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path, name: Path | None = None) -> Iterator[tuple[int, str]]:
    """Yields the number and the stripped text of each line that is not blank.

    The path `-` is the standard input. Errors call the file by its `name`, if it is a copy.
    """
    with (
        _reading(name or path),
        open(_source(path), encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        for number, line in enumerate(file, 1):
            if ("\0" in line or not line.isascii()) and (found := _NO_TEXT.search(line)):
                raise UsageError(
                    f"cannot read {name or path}: it is not UTF-8 text, since line {number} has "
                    f"the byte {ord(found[0]) & 0xFF:#04x}; if it is UTF-16 or Latin-1, convert it"
                )
            if text := line.strip():
                yield number, text


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """Yields the path itself, or a temporary copy of what can be read only once, such as a pipe."""
    if str(path) != "-" and path.is_file():
        yield path
        return
    with NamedTemporaryFile(prefix="tilewright-") as copy:
        with _reading(path), open(_source(path), "rb") as file:
            shutil.copyfileobj(file, copy)
            copy.flush()
        yield Path(copy.name)


def _source(path: Path) -> Path | int:
    return sys.stdin.fileno() if str(path) == "-" else path


@contextmanager
def _reading(name: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
