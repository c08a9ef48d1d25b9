"""Reads single fields of the flatbuffers in which IREE stores its executables."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """A table of a flatbuffer. Its fields are numbered in the order of its schema."""

    contents: bytes
    start: int

    @staticmethod
    def root(contents: bytes, start: int) -> Table:
        return Table(contents, start + struct.unpack_from("<I", contents, start)[0])

    def integers(self, field: int, count: int = 1) -> tuple[int, ...]:
        """Reads a uint32, or a struct of several. A field that is left out is zero."""
        at = self._locate(field)
        return (0,) * count if at is None else struct.unpack_from(f"<{count}I", self.contents, at)

    def vector(self, field: int) -> range:
        """Locates a vector or a string. The range starts at its offset and has its length."""
        if (at := self._locate(field)) is None:
            return range(0)
        at += self._read(at)
        return range(at + 4, at + 4 + self._read(at))

    def text(self, field: int) -> str:
        span = self.vector(field)
        return self.contents[span.start : span.stop].decode()

    def tables(self, field: int) -> Iterator[Table]:
        span = self.vector(field)
        return (Table.root(self.contents, span.start + 4 * at) for at in range(len(span)))

    def _locate(self, field: int) -> int | None:
        layout, slot = self.start - self._read(self.start, "<i"), 4 + 2 * field
        offset = self._read(layout + slot, "<H") if slot < self._read(layout, "<H") else 0
        return self.start + offset if offset else None

    def _read(self, at: int, form: str = "<I") -> int:
        return struct.unpack_from(form, self.contents, at)[0]
