"""Seeds the random generator of a program that is called from C, as the runtime does in Python.

Until the caller gives a seed, the program draws one from the system when it is created, when it is
reset, and in the child of a fork. Otherwise the workers of a service would draw the same numbers.
"""

from tilewright.codegen.library.session import now
from tilewright.mlir.procedures import Word, external, procedure, when, zeros
from tilewright.mlir.records import WORD, Field, Pointer, Record


class Seed(Record):
    value = Field()
    is_given = Field()
    forks = Field()
    """The process's count of forks when the stream last started."""


def watch_forks() -> None:
    """Has each child count its fork, which spares every call a system call to learn its process."""
    external("__register_atfork", 0, 0, _count_fork, 0)


@procedure
def start_stream(seed: Seed, generator: Pointer) -> None:
    """Writes the generator's state, which is a seed and a count of calls."""
    with when(seed.is_given.equals(0)):
        # The clock and the process's id remain if the system refuses its random bytes.
        drawn = Pointer.holding(now() ^ external("getpid") << 40)
        external("getrandom", drawn, WORD, 0)
        seed.value = drawn.get()
    generator[0].set(seed.value)
    generator[1].set(0)
    seed.forks = _forks().get()


def follow_forks(seed: Seed, generator: Word) -> None:
    """Starts a new stream if the process has forked from the one that drew the seed."""
    with when(seed.forks.differs(_forks().get()) & seed.is_given.equals(0)):
        start_stream(seed, generator)


def _forks() -> Pointer:
    return Pointer(zeros("forks", WORD))


@procedure
def _count_fork() -> None:
    _forks().set(_forks().get() + 1)
