"""The layouts that this package shares with the host code of a program for CUDA.

Stored files depend on them, so they can only grow at the end.
"""

from enum import IntEnum

QUEUE_ROWS = 1024
"""The launches that the queue holds. Host code has them submitted when it is full."""


class Channel(IntEnum):
    """The positions in an array of words that both sides read and write."""

    SERVE = 0
    """A function that takes a `Request`."""
    WEIGHTS = 1
    """An array with the address of each constant in the mapped file."""
    GLOBALS = 2
    """The host code's table, which starts with the address of each part of the state."""
    QUEUE = 3
    ROW_WORDS = 4
    QUEUED = 5
    """The number of rows that await submission."""
    ANSWER = 6
    """The runtime's answer to a request, which is 0 if that fails."""
    OPERANDS = 7
    """The first of a request's operands, of which there are up to four."""


class Request(IntEnum):
    """The services that host code asks of the runtime."""

    ACQUIRE = 0
    """Allocates, given a `Step`, a size, and an array of live addresses with its length."""
    UPLOAD = 1
    """Copies a constant, given by address and length, to the device, and answers with its address.
    """
    COPY = 2
    """Copies. The operands are a target, a source and a length."""
    FILL = 3
    """Fills. The operands are a target, a pattern repeated to a whole word, and a length."""
    SUBMIT = 4
    WAIT = 5
    FAIL = 6
    """Fails the call. The operands are a format for `printf` and its two values."""


class Row(IntEnum):
    """The positions in a row of the queue, which describes one launch."""

    KERNEL = 0
    """The kernel's position in the manifest's `cuda_kernels`."""
    DISPATCH = 1
    """The dispatch's position in the manifest's `dispatches`, or -1."""
    GRID = 2
    PARAMETERS = 5
