"""The library's own part of a context, and how it reports a failure and records a step."""

from tilewright.codegen.common.context import MESSAGE_BYTES, Context
from tilewright.mlir.procedures import Word, WordLike, call_at, external, procedure, return_, when
from tilewright.mlir.records import WORD, Array, Field, Pointer, Record
from tilewright_runtime.backends.native.abi import Status

_CLOCK_MONOTONIC = 1


class Running(Context):
    mutex = Array(8)
    message = Array(MESSAGE_BYTES, size=1)
    blocks = Field()
    """The first block in the arena's list."""
    calls = Field()
    """The number of calls and resets so far, by which the arena tells the time."""
    keeps_result_addresses = Field()
    """Nonzero if the blocks of results must stay allocated; see `arena.discard`."""
    scratch = Field()
    """The scratch memory of the calling thread."""
    hook = Field()
    """A procedure of the context and a size to allocate, or 0. If it returns 1, the call ends."""
    hook_data = Field()
    cycles = Field()
    """The estimated cycles of the dispatches since the hook last ran."""
    is_traced = Field()
    steps = Field()
    step_count = Field()
    step_capacity = Field()

    # The dispatch that is running.
    function = Field()
    stride = Field()
    """The distance along x from one workgroup that has work to the next."""
    across = Field()
    """The number of workgroups along x that have work."""
    dispatch = Array(6)
    environment = Array(12)
    """IREE's executable environment, which stays zero since kernels import nothing."""


class _Step(Record):
    kind = Field()
    subject = Field()
    size = Field()
    start = Field()
    end = Field()


@procedure
def fail(context: Running, status: Word, text: Word, first: Word, second: Word) -> None:
    """Fails the call, unless it has failed already. `text` is a format for the two values."""
    with when(context.status.equals(0)):
        context.status = status
        external("snprintf", context.message, MESSAGE_BYTES, text, first, second)
    return_(context.status)


def consult_hook(context: Running, size: WordLike) -> None:
    with when(context.hook), when(call_at(context.hook, context, size)):
        context.status = Status.INTERRUPTED


@procedure
def now() -> None:
    """Returns the time in nanoseconds, on the clock of Python's `time.monotonic`."""
    external("clock_gettime", _CLOCK_MONOTONIC, time := Pointer.on_stack(2))
    return_(time[0].get() * 10**9 + time[1].get())


@procedure
def start_step(context: Running) -> None:
    with when(context.is_traced):
        return_(now())


@procedure
def record(context: Running, kind: Word, subject: Word, size: Word, start: Word) -> None:
    with when(context.is_traced.equals(0)):
        return_()
    end, count = now(), context.step_count
    with when(count.equals(context.step_capacity)):
        capacity = (count * 2).max(4096 // WORD)
        with when((grown := external("realloc", context.steps, capacity * _Step.SIZE)).equals(0)):
            return_(fail(context, Status.OUT_OF_MEMORY, "no memory is left for the trace", 0, 0))
        context.steps, context.step_capacity = grown, capacity
    step, context.step_count = _Step(context.steps)[count], count + 1
    step.kind, step.subject, step.size, step.start, step.end = kind, subject, size, start, end
