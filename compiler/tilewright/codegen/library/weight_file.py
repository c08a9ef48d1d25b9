"""Maps the weights of an exported library, and checks them.

The checksum adds up a bijection of each word and its position, so it notices any damage to one
word, and words that have moved. Without a chain from word to word, threads can share the file.
"""

import errno

import numpy as np

from tilewright.codegen.library.cpus import PATH_BYTES
from tilewright.codegen.library.pool import Dispatch, Workgroup
from tilewright.codegen.library.session import Running
from tilewright.mlir.procedures import (
    Variable,
    Word,
    as_int,
    call_at,
    count,
    external,
    procedure,
    return_,
    when,
    word,
    zeros,
)
from tilewright.mlir.records import WORD, Pointer
from tilewright.mlir.scalars import Scalar

# Two large odd numbers: 2**64 over the golden ratio, and one of SplitMix64's.
_STEP, _MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9
_O_CLOEXEC, _SEEK_END, _PROT_READ, _MAP_PRIVATE = 0x80000, 2, 1, 2
# A thread checks so many words at a time, in about a millisecond.
_CHUNK_WORDS = 1 << 19


def checksum_of(words: np.ndarray, first: int) -> int:
    """Returns the checksum of uint64 words that start at word `first`. Those of parts add up."""
    mixed = (words + np.arange(first, first + len(words), dtype=np.uint64) * _STEP) * _MIX
    return int((mixed ^ mixed >> 32).sum(dtype=np.uint64))


@procedure
def checksum(context: Running, start: Word, length: Word) -> None:
    """Computes the checksum on the context's threads, with a workgroup for each chunk."""
    total, chunks = Pointer.holding(0), (length / WORD + _CHUNK_WORDS - 1) / _CHUNK_WORDS
    for at, value in enumerate((start, length / WORD, total.address)):
        context.bindings[at].set(value)
    call_at(context.launch, context, _add_chunk, chunks, 1, 1, 1, context.threads, -1, 0)
    return_(total.get())


@procedure
def _add_chunk(_environment: Word, dispatch: Dispatch, workgroup: Workgroup) -> None:
    start, end, result = (Pointer(dispatch.bindings)[at].get() for at in range(3))
    words, first, total = Pointer(start), workgroup.x * _CHUNK_WORDS, Variable(0)
    for at in count(end.min(first + _CHUNK_WORDS), first):
        mixed = Scalar(((words[at].get() + at * _STEP) * _MIX).value, is_unsigned=True)
        total.set(total.get() + (mixed ^ mixed >> 32))
    Pointer(result).add(total.get())


def weights_path() -> Word:
    """Returns the address of the path that `locate` has found."""
    return zeros("weights", 2 * PATH_BYTES)


@procedure
def locate(name: Word) -> None:
    """Finds the file of this name beside the library, or beside the target of a link to it.

    It must run as the library is loaded. The loader's path may be relative to the working folder,
    which the process can change afterwards.
    """
    path = weights_path()
    found, slash = Pointer.holding(0, 0, 0, 0), Variable(path - 1)
    external("dladdr", checksum, found)
    with when(external("realpath", found.get(), path)):
        slash.set(external("strrchr", path, ord("/")))
    external("snprintf", slash.get() + 1, PATH_BYTES, "%s", name)


@procedure
def map_file(path: Word, length: Word) -> None:
    """Maps a file and returns its address: 0 if its length is wrong, or -1 with `errno` set."""
    with when((descriptor := as_int(external("open", path, _O_CLOEXEC))) < 0):
        return_(-1)
    address = Variable(0)
    with when(external("lseek", descriptor, 0, _SEEK_END).equals(length)):
        address.set(external("mmap", 0, length, _PROT_READ, _MAP_PRIVATE, descriptor, 0))
    external("close", descriptor)
    return_(address.get())


def last_system_error() -> tuple[Word, Scalar]:
    """Returns the text of `errno`, and whether it means that memory or descriptors ran out."""
    number = Pointer(word(external("__errno_location")), size=4).get()
    is_shortage = (
        number.equals(errno.ENOMEM) | number.equals(errno.EMFILE) | number.equals(errno.ENFILE)
    )
    return external("strerror", number), is_shortage
