"""Finds the constants of the host's code in the file that IREE has written.

A large one is a member of the zip archive. One under 4 KiB lies inside IREE's flatbuffer.
"""

import mmap
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.mlir import ir, ops
from tilewright_runtime import CompileError
from tilewright_runtime.artifact import member_offset

# The numbers of two fields in IREE's bytecode_module_def.fbs.
_RODATA_SEGMENTS, _EMBEDDED_DATA = 9, 2


def find_constants(constants: Sequence[ir.Operation], path: Path) -> list[tuple[int, int]]:
    """The offset in the file and the length of each `util.buffer.constant`."""
    if not constants:
        return []
    messages = ops.walk(ops.statement_of(constants[0]).parent.parent, "cf.assert")
    texts = {op.attributes["msg"].value.encode() for op in messages}
    segments, places = list(_segments(path, texts)), []
    for op in constants:
        length = int(re.findall(r"composite<(\d+)xi8", str(op.attributes["value"]))[0])
        found = [each for each in segments if each[1] == length]
        if len(found) != 1:
            raise CompileError(f"IREE has stored {len(found)} constants of {length} bytes, not one")
        places += found
    return places


def _segments(path: Path, texts: set[bytes]) -> Iterator[tuple[int, int]]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for member in archive.infolist():
            start = member_offset(contents, member)
            if member.filename.endswith(".bin"):
                yield start, member.file_size
            elif member.filename == "module.fb":
                module = archive.read(member)
                for at, length in _embedded(module):
                    if module[at : at + length] not in texts:
                        yield start + at, length


def _embedded(module: bytes) -> Iterator[tuple[int, int]]:
    def number(at: int, kind: str = "<I") -> int:
        return struct.unpack_from(kind, module, at)[0]

    def field(table: int, position: int) -> int | None:
        """Where the vector in that field starts, with its length."""
        fields, slot = table - number(table, "<i"), 4 + 2 * position
        offset = number(fields + slot, "<H") if slot < number(fields, "<H") else 0
        return table + offset + number(table + offset) if offset else None

    # The flatbuffer's own length comes first.
    if segments := field(4 + number(4), _RODATA_SEGMENTS):
        for at in range(segments + 4, segments + 4 + 4 * number(segments), 4):
            if data := field(at + number(at), _EMBEDDED_DATA):
                yield data + 4, number(data)
