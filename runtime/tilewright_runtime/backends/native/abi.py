"""The numbers and the layouts that this package shares with the native code in a file.

Stored files depend on them, so they can only grow at the end.
"""

from enum import IntEnum

from tilewright_runtime.dtypes import DTYPES

DTYPE_CODES = {name: code for code, name in enumerate(DTYPES, 1)}
"""The number of each dtype. None is 0, so a descriptor that was only cleared has no dtype."""

MAX_THREADS = 256
MASK_BYTES = 128
"""The size of a set of CPUs, as the C library's `cpu_set_t`."""


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    FAILED = 2
    """A check in the program has failed, such as that of an index."""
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
    """The kinds of step that a trace records, each as: kind, subject, size, start and end."""

    LAUNCH = 0
    """The subject is the dispatch's position in the manifest, and the size its workers."""
    COPY = 1
    FILL = 2
    RELEASE = 3
    """The release of a block. For this and every later kind, the subject is an address."""
    TRANSIENT = 4
    """An allocation, like every later kind. These kinds also label the arena's blocks."""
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

TORCH = (
    *("describe", "requires_grad_name", "is_grad_enabled", "is_tracing", "dispatch_mode_count"),
    *("forward_ad_globals", "dual_level_name"),
)
"""The words of the table through which the library inspects torch tensors.

Before either table grows, the runtime needs a way to tell its length in a stored library.
"""
