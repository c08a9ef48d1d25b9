"""Maps the code of an ELF file that imports nothing and whose functions need no relocation."""

import ctypes
import mmap
import os
import struct

from tilewright_runtime.errors import LoadError

_HEADER, _SEGMENT = struct.Struct("<24xQQ14xHH"), struct.Struct("<IIQQ8xQ")
_LOAD, _WRITABLE = 1, 2


def flatten(library: bytes) -> tuple[bytes, int]:
    """Lays out an ELF file's code and constants for memory, and returns its entry's offset too."""
    entry, table, size, count = _HEADER.unpack_from(library)
    image = bytearray()
    for at in range(table, table + size * count, size):
        kind, flags, offset, address, length = _SEGMENT.unpack_from(library, at)
        if kind == _LOAD and not flags & _WRITABLE:
            image = image.ljust(address, b"\0") + library[offset : offset + length]
    return bytes(image), entry


class Image:
    def __init__(self, library: bytes) -> None:
        contents, entry = flatten(library)
        self._memory = mmap.mmap(-1, len(contents), mmap.MAP_PRIVATE)
        self._memory.write(contents)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.entry = self.address + entry
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(len(contents))
        if ctypes.CDLL(None, use_errno=True).mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            reason = os.strerror(ctypes.get_errno())
            raise LoadError(f"the program's code cannot be made executable: {reason}")
