"""The kinds of buffer that we allocate, each as IREE's memory type and usage."""

from enum import IntFlag


class Type(IntFlag):
    """The members of IREE's `MemoryType` that we use."""

    DEVICE_LOCAL = 0x30
    DEVICE_VISIBLE = 0x10
    HOST_CACHED = 0x8
    HOST_COHERENT = 0x4
    HOST_LOCAL = 0x46
    HOST_VISIBLE = 0x2


class Usage(IntFlag):
    """The members of IREE's `BufferUsage` that we use."""

    DEFAULT = 0xC03
    MAPPING = 0x9000000
    MAPPING_PERSISTENT = 0x2000000
    TRANSFER = 0x3


ON_HOST = (
    int(Type.DEVICE_LOCAL | Type.HOST_VISIBLE),
    int(Usage.DEFAULT | Usage.MAPPING | Usage.MAPPING_PERSISTENT),
)
ON_GPU = int(Type.DEVICE_LOCAL), int(Usage.DEFAULT)
STAGING = (
    int(Type.HOST_LOCAL | Type.HOST_CACHED | Type.HOST_COHERENT | Type.DEVICE_VISIBLE),
    int(Usage.TRANSFER | Usage.MAPPING),
)
"""A buffer for transfers. Without HOST_CACHED, CUDA gives memory that is very slow to read."""

STAGING_BYTES = 16 << 20
"""The largest staging buffer that is kept, since pinning memory takes longer than copying it.

Copying so much takes twenty times as long as waiting for the copy to finish.
"""
