"""What a program's host code and the library that runs it know of each other.

The host code imports nothing and needs no relocation, so it runs wherever its bytes are mapped. It
calls the library through the addresses in its `Context`.
"""

from tilewright.mlir.records import Array, Field, Record

MESSAGE_BYTES = 1024
ALIGNMENT = 64
# IREE's limits for one dispatch.
_MAX_CONSTANTS, _MAX_BINDINGS = 64, 32


class Tensor(Record):
    """An argument or a result. It is dense, and in row-major order."""

    data = Field()
    dtype = Field()
    rank = Field()
    shape = Field()


class Context(Record):
    """One running copy of a program. Once `status` is not 0, the library's steps do nothing."""

    acquire = Field()
    release = Field()
    launch = Field()
    copy = Field()
    fill = Field()
    fail = Field()

    host = Field()
    kernels = Field()
    """The address at which the kernels' library is mapped."""
    weights = Field()
    """An array with the address of each constant."""
    globals = Field()
    """An array that starts with the address of each part of the state. Since format 9, the next
    word is 1 while the state is half-written."""
    threads = Field()
    status = Field()

    constants = Array(_MAX_CONSTANTS, size=4)
    bindings = Array(_MAX_BINDINGS)
