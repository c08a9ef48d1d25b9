"""Finds what native host code reads in the archive that IREE has written: constants and PTX."""

import mmap
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.analysis.disassembly.gpu_code import cuda_kernels
from tilewright.mlir import attributes, ir
from tilewright_runtime.format.artifact import is_gpu_executable, member_offset
from tilewright_runtime.format.manifest import CudaKernel


def find_constants(constants: Sequence[ir.Operation], path: Path) -> list[tuple[int, int]]:
    """Returns the offset in the file and the length of each `util.buffer.constant`.

    Each lies in the member whose name `driver.name_constants` gave it. Where equal buffers share
    a name, IREE may have appended `_0` or the like.
    """
    found = {
        Path(member.filename).stem.partition("_")[0]: (offset, member.file_size)
        for member, offset, _ in _members(path)
    }
    return [found[attributes.get(op, "name")] for op in constants]


def find_cuda_kernels(path: Path) -> list[CudaKernel]:
    return [
        kernel
        for member, offset, archive in _members(path)
        if is_gpu_executable(member.filename)
        for kernel in cuda_kernels(archive.read(member), offset)
    ]


def _members(path: Path) -> Iterator[tuple[zipfile.ZipInfo, int, zipfile.ZipFile]]:
    """Yields each member, with the offset of its data and the open archive."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for member in archive.infolist():
            yield member, member_offset(contents, member), archive
