"""The numbers and the layouts that this package shares with the native code in a file.

Stored files depend on them, so they can only grow at the end.
"""

from enum import IntEnum

from tilewright_runtime.dtypes import DTYPES

DTYPE_CODES = {name: code for code, name in enumerate(DTYPES, 1)}
"""No type is 0, so a tensor that was only cleared has none."""

MAX_THREADS = 256


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    FAILED = 2
    """A check in the program, as of an index."""
    OUT_OF_MEMORY = 3
    WRONG_CPU = 4
    BAD_WEIGHTS = 5
    INTERRUPTED = 6


class Entry(IntEnum):
    INITIALIZE = 0
    RESET = 1
    MAIN = 2
    """The first of the program's entry points. The others follow in their order."""


class Step(IntEnum):
    """What a trace records, in five words: this, a subject, a size, a start and an end."""

    LAUNCH = 0
    """The subject is the dispatch's position in the manifest, and the size its workers."""
    COPY = 1
    FILL = 2
    RELEASE = 3
    """From here on, the subject is an address."""
    TRANSIENT = 4
    """This and the rest allocate, and are also the kinds of block in the arena."""
    RESULT = 5
    ARGUMENT = 6
    PERSISTENT = 7
    STAGING = 8
    """Memory on the host that a GPU's copies reach too."""
    GLOBALS = 9
    """The table of a GPU's host code, which starts as zeros and is kept."""


PYTHON = (
    *("type_offset", "ndarray", "new_array", "set_base", "descriptors", "scalar_types"),
    *("tensor", "parameter", "to_dlpack", "is_neg", "dlpack_types", "to_torch"),
    *("run_error", "admit"),
)
"""The words of the table through which a call from Python reaches numpy, torch and this package."""
