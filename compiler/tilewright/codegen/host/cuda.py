"""Host code for a CUDA device. It queues launches, and asks the runtime for all else.

The code never calls the driver itself, so a stored file gains from a newer runtime. The two meet in
a `Channel`: the runtime takes the queued launches from it, and turns them into a CUDA graph.
"""

from collections.abc import Callable, Sequence

from tilewright.codegen.common.context import Context
from tilewright.codegen.host.device import Device, Launch, count_workgroups
from tilewright.mlir import passmanager
from tilewright.mlir.procedures import (
    Procedure,
    Word,
    WordLike,
    call_at,
    procedure,
    return_,
    when,
    word,
)
from tilewright.mlir.records import Field, Pointer
from tilewright_runtime.backends.cuda.abi import QUEUE_ROWS, Channel, Request, Row
from tilewright_runtime.backends.native.abi import Status, Step


class _Context(Context):
    channel = Field()


class CudaDevice(Device):
    """A device whose `exports` are in the order of the manifest's `cuda_kernels`."""

    staging_kind, globals_kind = Step.STAGING, Step.GLOBALS

    def wait(self, context: Context) -> None:
        _ask(_Context(context.address), Request.WAIT)

    def map_constant(self, context: Context, address: Word, length: Word) -> Word:
        return _ask(_Context(context.address), Request.UPLOAD, address, length)

    def entry_point(self, host: Procedure) -> Procedure:
        def enter(channel: Pointer, entry: Word, inputs: Word, results: Word) -> None:
            context = _Context.on_stack()
            context.acquire, context.release, context.fail = _acquire, _release, _fail
            context.copy, context.fill, context.channel, context.status = _copy, _fill, channel, 0
            context.weights = channel[Channel.WEIGHTS].get()
            context.globals = channel[Channel.GLOBALS].get()
            host(context, entry, inputs, results)
            channel[Channel.GLOBALS].set(context.globals)
            return_(context.status)

        return Procedure("enter", enter, Pointer, *[word] * 3)

    def _launcher_body(self, launch: Launch) -> Callable[..., None]:
        """Returns the body of the procedure that adds a row for this kernel to the queue."""
        # IREE leaves the grids of its own GPU kernels as affine maps.
        export = self.exports[launch.kernel]
        passmanager.PassManager.parse("any(lower-affine)").run(export)

        def body(general: Context, number: Word, *workload: Word) -> None:
            context = _Context(general.address)
            x, y, z = count_workgroups(export, word(1), workload)
            with when(x.equals(0) | y.equals(0) | z.equals(0)):
                return_()
            channel = Pointer(context.channel)
            with when(channel[Channel.QUEUED].get().equals(QUEUE_ROWS)):
                _ask(context, Request.SUBMIT)
            with when(context.status):
                return_()
            queued = channel[Channel.QUEUED].get()
            row = Pointer(channel[Channel.QUEUE].get())[queued * channel[Channel.ROW_WORDS].get()]
            head: Sequence[WordLike] = list(self.exports).index(launch.kernel), number, x, y, z
            bindings = [context.bindings[at].get() for at in range(launch.binding_count)]
            constants = [context.constants[at].get() for at in range(launch.constant_count)]
            assert len(head) == Row.PARAMETERS
            for at, value in enumerate([*head, *bindings, *constants]):
                row[at].set(value)
            channel[Channel.QUEUED].set(queued + 1)

        return body


def _ask(context: _Context, request: Request, *operands: WordLike) -> Word:
    return _serve(context, request, *[*operands, 0, 0, 0, 0][:4])


@procedure
def _serve(context: _Context, request: Word, a: Word, b: Word, c: Word, d: Word) -> None:
    """Returns the runtime's answer. If there is none, the runtime has an error to raise."""
    with when(context.status):
        return_(0)
    channel = Pointer(context.channel)
    for at, operand in enumerate((a, b, c, d), Channel.OPERANDS):
        channel[at].set(operand)
    channel[Channel.ANSWER].set(0)
    call_at(channel[Channel.SERVE].get(), request)
    with when((answer := channel[Channel.ANSWER].get()).equals(0)):
        context.status = Status.FAILED
    return_(answer)


_serve.is_inlinable = False


@procedure
def _acquire(context: _Context, kind: Word, size: Word, live: Word, live_count: Word) -> None:
    return_(_ask(context, Request.ACQUIRE, kind, size, live, live_count))


@procedure
def _release(_context: Word, _address: Word, _size: Word) -> None:
    """Does nothing, since each acquisition lists the blocks that are still in use."""


@procedure
def _copy(context: _Context, target: Word, source: Word, length: Word) -> None:
    with when(target.differs(source) & (length > 0)):
        _ask(context, Request.COPY, target, source, length)


@procedure
def _fill(context: _Context, target: Word, pattern: Word, length: Word) -> None:
    with when(length > 0):
        _ask(context, Request.FILL, target, pattern, length)


@procedure
def _fail(context: _Context, _status: Word, text: Word, first: Word, second: Word) -> None:
    _ask(context, Request.FAIL, text, first, second)
