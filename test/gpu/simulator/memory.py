"""Global and shared memory, which check every access."""

from collections import deque

import numpy as np

BANKS, BANK_BYTES = 32, 4
_NOBODY, _SEVERAL = -1, -2
# Buffers lie so far apart that an address tells which one it means.
_SPACING = 1 << 40


class Fault(AssertionError):
    pass


def require(condition, message):
    if not np.all(condition):
        raise Fault(message)


def spans(addresses, size):
    require(addresses % size == 0, f"an access of {size} bytes is misaligned")
    return addresses[:, None] + np.arange(size)


class GlobalMemory:
    def __init__(self, buffers):
        self._buffers = buffers

    def start(self, binding):
        return (binding + 1) * _SPACING

    def read(self, addresses, size):
        buffer, places = self._locate(addresses, size)
        return buffer[places]

    def write(self, addresses, contents):
        buffer, places = self._locate(addresses, contents.shape[1])
        buffer[places] = contents

    def _locate(self, addresses, size):
        binding = int(addresses[0]) // _SPACING - 1
        places = spans(addresses - self.start(binding), size)
        require(0 <= binding < len(self._buffers), "an address lies in no buffer")
        buffer = self._buffers[binding]
        require((places >= 0) & (places < len(buffer)), "an access lies outside its buffer")
        return buffer, places


class SharedMemory:
    """Between two barriers, a byte that one thread writes is no other thread's to read."""

    def __init__(self, size):
        self._bytes = np.full(size, 0xFF, np.uint8)
        self._reader, self._writer = np.full((2, size), _NOBODY)
        self._is_arriving, self._is_unpublished = np.zeros((2, size), bool)
        self._copies, self._multiplications = deque([[]]), deque([[]])

    def read(self, threads, addresses, size):
        places, own = self._places(addresses, size), threads[:, None]
        require(~self._is_arriving[places], "a copy is read before it is waited for")
        writer = self._writer[places]
        require((writer == _NOBODY) | (writer == own), "a read races with a write")
        is_first = np.isin(self._reader[places], _NOBODY) | (self._reader[places] == own)
        self._reader[places] = own
        is_alone = is_first & (self._reader[places] == own)
        self._reader[places[~is_alone]] = _SEVERAL
        return self._bytes[places]

    def write(self, threads, addresses, contents):
        places = self._claim(threads, addresses, contents.shape[1])
        require(~self._is_arriving[places], "a write races with a copy")
        self._put(threads, places, contents)

    def barrier(self):
        self._reader[:] = self._writer[:] = _NOBODY
        for places in (each for group in self._multiplications for each in group):
            self._reader[places] = _SEVERAL

    def start_copy(self, threads, addresses, contents):
        places = self._claim(threads, addresses, contents.shape[1])
        self._is_arriving[places] = True
        self._copies[-1].append((threads, places, contents))

    def commit_copies(self):
        self._copies.append([])

    def await_copies(self, pending):
        while len(self._copies) - 1 > pending:
            for threads, places, contents in self._copies.popleft():
                self._is_arriving[places] = False
                self._put(threads, places, contents)

    def publish(self):
        self._is_unpublished[:] = False

    def read_in_background(self, addresses, size):
        """As wgmma does, until it is waited for."""
        places = self._places(addresses, size)
        require(~self._is_unpublished[places], "wgmma reads a write that no fence has published")
        self._multiplications[-1].append(places)
        return self.read(np.full(len(addresses), _SEVERAL), addresses, size)

    def commit_multiplications(self):
        self._multiplications.append([])

    def await_multiplications(self, pending):
        while len(self._multiplications) - 1 > pending:
            self._multiplications.popleft()

    def _places(self, addresses, size):
        places = spans(addresses, size)
        require((places >= 0) & (places < len(self._bytes)), "an access lies outside shared memory")
        return places

    def _claim(self, threads, addresses, size):
        places = self._places(addresses, size)
        reader = self._reader[places]
        require((reader == _NOBODY) | (reader == threads[:, None]), "a write races with a read")
        return places

    def _put(self, threads, places, contents):
        self._bytes[places], self._writer[places] = contents, threads[:, None]
        require(self._bytes[places] == contents, "two threads write different values to one place")
        self._is_unpublished[places] = True


def bank_cycles(threads, addresses, size):
    """The cycles that the slowest part of an access takes. One means that it has no conflict.

    The banks serve as many neighbouring lanes at a time as would fill them, and 32 at most.
    """
    parts = threads // (BANKS * BANK_BYTES // max(size, BANK_BYTES))
    words = addresses[:, None] // BANK_BYTES + np.arange(max(1, size // BANK_BYTES))
    distinct = np.unique(parts[:, None] << 32 | words)
    return int(np.bincount((distinct >> 32) * BANKS + distinct % BANKS).max())
