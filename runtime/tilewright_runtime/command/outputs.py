"""The result files of `generate`, `transcribe` and `embed`: which may be written, and how."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tilewright_runtime import UsageError
from tilewright_runtime.command.batches import report
from tilewright_runtime.command.flags import check_output
from tilewright_runtime.command.journal import Journal

# So many of an existing file's first bytes tell its kind.
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Kind:
    name: str
    suffixes: tuple[str, ...]
    start: bytes
    """A regular expression that matches the start of such a file."""


def names_folder(name: str) -> bool:
    return name.endswith(os.sep) or os.path.isdir(name)


def checked_output(name: str, kind: Kind, sources: Iterable[Path]) -> Path:
    """Refuses, before any work, a file whose name or whose present contents are of another kind."""
    if names_folder(name):
        raise UsageError(f"cannot write {name}: it is a folder; name a {kind.suffixes[0]} file")
    for source in sources:
        check_output(Path(name), source)
    if (path := Path(name)).is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
        if head and not re.match(kind.start, head):
            raise UsageError(
                f"will not overwrite {name}, which is not {kind.name}; "
                "name another output after -o, or delete the file first"
            )
    if path.suffix.lower() not in ("", *kind.suffixes) and (path.is_file() or not path.exists()):
        suffixes = " or ".join(kind.suffixes)
        raise UsageError(f"cannot write {name}: {kind.name} has the suffix {suffixes}")
    return path


class Output:
    """A file that is written as the results are made. An earlier one stays until it is whole."""

    def __init__(self, path: Path, journal: Journal, verb: str) -> None:
        self._journal, self._verb = journal, verb
        self._file: BinaryIO | None = None
        self.path = path.resolve() if path.is_file() and path.is_symlink() else path
        has_earlier = path.is_file() and path.stat().st_size
        self.draft = Path(f"{self.path}.partial") if has_earlier else self.path
        """The file that takes the results until all inputs have been tried."""
        self.has_failures = False

    @property
    def file(self) -> BinaryIO:
        """The draft. It is made on first use, so a run without a result leaves no file."""
        if self._file is None:
            self._file = self.draft.open("wb")
            if self.draft == self.path:
                self._journal.add(self.path.name)
            else:
                shutil.copymode(self.path, self.draft)
        return self._file

    def write(self, text: str, errors: str) -> None:
        self.file.write(text.encode(errors=errors))
        self.file.flush()

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, failure: object, *_details: object) -> None:
        """Puts the draft in place, unless it lacks results that the earlier file may have."""
        if self._file is None:
            return
        self._file.close()
        if failure or self.draft == self.path:
            return
        # What an interrupted run of this very job has begun holds nothing that the draft lacks.
        if self.has_failures and self.path.name not in self._journal:
            self._journal.is_needed = True
            notice = f"{self.path} stays as it was; this run is in {self.draft}"
            report(self._verb, "notice", notice)
        else:
            self.draft = self.draft.replace(self.path)
