"""Computes the CRC-32 of a large buffer on all the cores that the process may use."""

from concurrent.futures import ThreadPoolExecutor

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
    total = 0
    try:
        with ThreadPoolExecutor(usable_threads()) as pool:  # zlib releases the interpreter's lock
            for chunk, own in zip(chunks, pool.map(zlib_ng.crc32, chunks), strict=True):
                total = zlib_ng.crc32_combine(total, own, len(chunk))
    except RuntimeError:  # the system has no more threads
        return zlib_ng.crc32(contents)
    return total
