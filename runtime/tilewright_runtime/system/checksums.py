"""Computes the CRC-32 of a large buffer on all the cores that the process may use."""

import threading
from contextlib import suppress

from zlib_ng import zlib_ng

from tilewright_runtime.system.threads import usable_threads

# A thread takes so many bytes at a time, which keep it busy for far longer than it takes to start.
_CHUNK_BYTES = 16 << 20


def crc32(contents: memoryview) -> int:
    """Returns the checksum.

    Threads take chunks in order, so an uncached file is read in sequence.
    """
    chunks = [contents[at : at + _CHUNK_BYTES] for at in range(0, len(contents), _CHUNK_BYTES)]
    if len(chunks) < 2:
        return zlib_ng.crc32(contents)
    pending, found = list(range(len(chunks)))[::-1], dict[int, int]()

    def work() -> None:
        with suppress(IndexError):
            while True:
                at = pending.pop()
                found[at] = zlib_ng.crc32(chunks[at])  # which releases the interpreter's lock

    helpers = []
    try:
        with suppress(RuntimeError):  # the system has no more threads, so fewer share the work
            for _ in range(min(usable_threads(), len(chunks)) - 1):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        work()
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()
    total = 0
    for at, chunk in enumerate(chunks):
        total = zlib_ng.crc32_combine(total, found[at], len(chunk))
    return total
