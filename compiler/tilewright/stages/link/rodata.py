"""Finds what native host code reads in the file that IREE has written: constants and PTX.

A large constant is a member of the zip archive. One under 4 KiB lies inside IREE's flatbuffer.
"""

import mmap
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.analysis.disassembly.flatbuffers import Table
from tilewright.analysis.disassembly.gpu_code import cuda_kernels
from tilewright.mlir import ir, ops
from tilewright_runtime import CompileError
from tilewright_runtime.format.artifact import is_gpu_executable, member_offset
from tilewright_runtime.format.manifest import CudaKernel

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
    # The flatbuffer's own length comes first.
    for segment in Table.root(module, 4).tables(_RODATA_SEGMENTS):
        if data := segment.vector(_EMBEDDED_DATA):
            yield data.start, len(data)


def find_cuda_kernels(path: Path) -> list[CudaKernel]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return [
            kernel
            for member in archive.infolist()
            if is_gpu_executable(member.filename)
            for kernel in cuda_kernels(archive.read(member), member_offset(contents, member))
        ]
