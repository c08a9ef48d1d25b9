"""Maps the weights of an exported library, and checks them.

The checksum adds up a bijection of each word and its position, so it notices any damage to one
word, and words that have moved. Without a chain from word to word, it runs as fast as memory.
"""

import numpy as np

from tilewright.mlir.procedures import (
    Variable,
    Word,
    as_int,
    count,
    external,
    give,
    procedure,
    when,
    word,
)
from tilewright.mlir.records import WORD, Cell
from tilewright.mlir.scalars import Scalar

PATH_BYTES = 4096

# Two large odd numbers: 2**64 over the golden ratio, and one of SplitMix64's.
_STEP, _MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9
_O_CLOEXEC, _SEEK_END, _PROT_READ, _MAP_PRIVATE = 0x80000, 2, 1, 2


def checksum_of(words: np.ndarray, first: int) -> int:
    """Of words in uint64, from this position in the file. Those of several parts add up."""
    mixed = (words + np.arange(first, first + len(words), dtype=np.uint64) * _STEP) * _MIX
    return int((mixed ^ mixed >> 32).sum(dtype=np.uint64))


@procedure
def checksum(words: Cell, length: Word) -> None:
    total = Variable(0)
    for at in count(length / WORD):
        mixed = Scalar(((words[at].get() + at * _STEP) * _MIX).value, is_unsigned=True)
        total.set(total.get() + (mixed ^ mixed >> 32))
    give(total.get())


@procedure
def path_beside_library(path: Word, name: Word) -> None:
    """Writes it to a buffer of twice `PATH_BYTES`. It follows a link to the library."""
    found, slash = Cell.holding(0, 0, 0, 0), Variable(path - 1)
    external("dladdr", checksum, found)
    with when(external("realpath", found.get(), path)):
        slash.set(external("strrchr", path, ord("/")))
    external("snprintf", slash.get() + 1, PATH_BYTES, "%s", name)


@procedure
def map_file(path: Word, length: Word) -> None:
    """Its address, or 0 if it has another length, or -1 with `errno` set."""
    with when((descriptor := as_int(external("open", path, _O_CLOEXEC))) < 0):
        give(-1)
    address = Variable(0)
    with when(external("lseek", descriptor, 0, _SEEK_END).equals(length)):
        address.set(external("mmap", 0, length, _PROT_READ, _MAP_PRIVATE, descriptor, 0))
    external("close", descriptor)
    give(address.get())


def last_system_error() -> Word:
    return external("strerror", Cell(word(external("__errno_location")), size=4).get())
