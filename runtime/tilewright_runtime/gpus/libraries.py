"""Opens a vendor's driver library, for us and for IREE."""

import ctypes
import struct
from collections.abc import Sequence

from tilewright_runtime.errors import LoadError
from tilewright_runtime.system.loading import load_library

_HEADER, _SEGMENT, _ENTRY, _SYMBOL = (
    struct.Struct(each) for each in ("=16sHHIQQQIHHHHHH", "=IIQQQQQQ", "=qQ", "=IBBHQQ")
)
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 5, 6, 10, 11, 14
_ET_DYN, _READ_WRITE, _PAGE = 3, 6, 1 << 16


def open_driver(title: str, names: Sequence[str], advice: str) -> ctypes.CDLL:
    """Loads a driver by the first name that works, and makes it load under `names[0]` too.

    IREE asks for `libcuda.so`, a link that only development packages install.
    """
    for name in names:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        if name != names[0]:
            _alias(names[0], name)
        return library
    raise LoadError(f"the {title} driver is missing: {names[0]} cannot be loaded; {advice}")


def _alias(name: str, real: str) -> None:
    """Loads an empty library that is called `name` and depends on the real one."""
    strings = f"\0{name}\0{real}\0".encode()
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + 7 * _ENTRY.size
    strings_at = symbols_at + _SYMBOL.size
    size = strings_at + len(strings)
    entries = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(name) + 2,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL.size,
        0: 0,
    }
    with open("/proc/self/exe", "rb") as interpreter:
        identity, _, machine, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    sizes = _HEADER.size, _SEGMENT.size, 3, 0, 0, 0
    parts = [
        _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, *sizes),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, _PAGE),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, *[dynamic_at] * 3, *[7 * _ENTRY.size] * 2, 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
        *(_ENTRY.pack(*each) for each in entries.items()),
        bytes(_SYMBOL.size),
        strings,
    ]
    load_library(name, b"".join(parts))
