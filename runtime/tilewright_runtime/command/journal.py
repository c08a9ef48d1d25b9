"""Keeps the results of a batch's finished inputs, so that an interrupted batch can go on.

A journal is a file of records: a digest of the job and of one input, and that input's results. The
output is always written afresh, from these and from new results, so it is the same either way.
"""

import fcntl
import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from tilewright_runtime import Program, UsageError

# The digest, and the length and the CRC-32 of the results that follow.
_HEAD = struct.Struct("<32sQI")

_Item = TypeVar("_Item")
_Part = TypeVar("_Part")


class Journal:
    """The records of one output. Without a file, as for the standard output, it keeps none."""

    def __init__(self, file: BinaryIO | None, job: object) -> None:
        self._file, self._job = file, hashlib.sha256(repr(job).encode())
        self._earlier = {} if file is None else _index(file)
        self.is_needed = False
        """True if the file must stay although the batch has come to its end."""

    def __contains__(self, key: object) -> bool:
        """Tells whether an earlier run of the same job has left a record under this key."""
        return bool(self._earlier) and self._digest(key) in self._earlier

    def add(self, key: object, results: object = None) -> None:
        if self._file is not None:
            body = msgspec.msgpack.encode(results)
            self._file.write(_HEAD.pack(self._digest(key), len(body), zlib.crc32(body)) + body)
            self._file.flush()

    def resumed(
        self,
        items: Iterable[tuple[object, _Item]],
        compute: Callable[[Iterable[_Item]], Iterator[Iterable[_Part]]],
        kind: Any,
    ) -> Iterator[tuple[_Item, Iterable[_Part]]]:
        """Yields each item with its parts, which are of this kind. Only new ones are computed.

        Each item comes with a key whose `repr` tells it from any with another result. An item whose
        parts end in an error is not recorded.
        """
        every, ahead = tee((key, item, key in self) for key, item in items)
        computed = compute(item for _, item, is_done in ahead if not is_done)
        for key, item, is_done in every:
            yield item, self._read(key, kind) if is_done else self._recorded(key, next(computed))

    def _recorded(self, key: object, parts: Iterable[_Part]) -> Iterator[_Part]:
        seen = []
        for part in parts:
            seen.append(part)
            yield part
        self.add(key, seen)

    def _read(self, key: object, kind: Any) -> list[Any]:
        assert self._file is not None
        offset, length = self._earlier[self._digest(key)]
        self._file.seek(offset)
        return msgspec.msgpack.decode(self._file.read(length), type=list[kind])

    def _digest(self, key: object) -> bytes:
        (digest := self._job.copy()).update(repr(key).encode())
        return digest.digest()


@contextmanager
def open_journal(output: Path | None, program: Program, options: object) -> Iterator[Journal]:
    """Opens the journal of an output file or folder, and deletes it if the block comes to its end.

    Its records count only for the same program and the same `options`.
    """
    if output is None or (output.exists() and not (output.is_file() or output.is_dir())):
        yield Journal(None, None)
        return
    real = output.resolve()
    path = real / ".progress" if real.is_dir() else real.with_name(f".{real.name}.progress")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing {output}; wait for it to end") from None
        journal, has_ended = Journal(file, (program.manifest.members, options)), False
        try:
            yield journal
            has_ended = not journal.is_needed
        finally:
            if has_ended or not path.stat().st_size:
                path.unlink()


def _index(file: BinaryIO) -> dict[bytes, tuple[int, int]]:
    """Returns each record's offset and length, and cuts off one that a crash has left torn."""
    found, end, size = {}, 0, file.seek(0, 2)
    file.seek(0)
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        digest, length, checksum = _HEAD.unpack(head)
        if not 0 < length <= size or zlib.crc32(file.read(length)) != checksum:
            break
        found[digest], end = (end + _HEAD.size, length), file.tell()
    file.truncate(end)
    return found
