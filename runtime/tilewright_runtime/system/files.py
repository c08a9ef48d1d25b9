"""Writes a file so that readers see all of the old contents or all of the new."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tilewright_runtime.errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to, whose file replaces `path` only if the block succeeds.

    A program that is loaded from the old file keeps its mapping and is not disturbed.
    """
    try:
        is_special = Path(path).exists() and not Path(path).is_file()
        with _copying_into(path) if is_special else _renaming_over(Path(path).resolve()) as draft:
            yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _renaming_over(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".tilewright-{secrets.token_hex(4)}.tmp")
    try:
        draft.touch()
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _copying_into(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Copies the draft into a device or a pipe, such as /dev/null, which a rename would destroy."""
    with open(path, "wb") as sink, TemporaryDirectory() as folder:
        draft = Path(folder, "draft")
        yield draft
        with draft.open("rb") as source:
            shutil.copyfileobj(source, sink)
