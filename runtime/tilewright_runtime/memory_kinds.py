"""The kinds of buffer that we allocate, each as IREE's memory type and usage."""

from functools import reduce
from operator import or_

from iree.runtime import BufferUsage, MemoryType


def _kind(types: list[int], usages: list[int]) -> tuple[int, int]:
    return reduce(or_, map(int, types)), reduce(or_, map(int, usages))


ON_HOST = _kind(
    [MemoryType.DEVICE_LOCAL, MemoryType.HOST_VISIBLE],
    [BufferUsage.DEFAULT, BufferUsage.MAPPING, BufferUsage.MAPPING_PERSISTENT],
)
ON_GPU = _kind([MemoryType.DEVICE_LOCAL], [BufferUsage.DEFAULT])
STAGING = _kind(
    [
        MemoryType.HOST_LOCAL,
        MemoryType.HOST_CACHED,
        MemoryType.HOST_COHERENT,
        MemoryType.DEVICE_VISIBLE,
    ],
    [BufferUsage.TRANSFER, BufferUsage.MAPPING],
)
"""Without the cache, CUDA gives write-combined memory, which is very slow to read."""
