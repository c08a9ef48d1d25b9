"""A context's life, and the steps that host code asks of the library."""

from tilewright.codegen.library import arena, pool
from tilewright.codegen.library.machine import enter_ieee_mode, set_float_mode
from tilewright.codegen.library.session import Running, consult_hook, fail, record, start_step
from tilewright.mlir.procedures import (
    Variable,
    Word,
    call_at,
    count,
    external,
    procedure,
    return_,
    when,
    word,
)
from tilewright.mlir.records import WORD, Pointer
from tilewright.mlir.scalars import where
from tilewright_runtime.backends.native.abi import MAX_THREADS, Entry, Step

# The hook runs after this many cycles of estimated work: some tens of milliseconds.
_HOOK_CYCLES = 50_000_000
_EACH_BYTE = 0x0101010101010101


@procedure
def create(host: Word, kernels: Word, weights: Word) -> None:
    """Returns a context with one thread, or 0 without memory. `prepare` must then initialize it."""
    context = Running(external("calloc", Running.SIZE + pool.SCRATCH_BYTES, 1))
    with when(context.address):
        context.acquire, context.release, context.fail = arena.acquire, arena.release, fail
        context.launch, context.copy, context.fill = _launch, _copy, _fill
        context.host, context.kernels, context.weights, context.threads = host, kernels, weights, 1
        context.scratch = (context.address + Running.SIZE + 63) & -64
        dispatch = pool.Dispatch(context.dispatch.address)
        dispatch.constants = context.constants
        dispatch.bindings = dispatch.lengths = context.bindings
    return_(context)


@procedure
def destroy(context: Running) -> None:
    for block in arena.blocks_of(context):
        arena.let_go(block)
    external("free", context.steps)
    external("free", context)


@procedure
def set_threads(context: Running, threads: Word) -> None:
    context.threads = threads.max(1).min(MAX_THREADS)


@procedure
def run(context: Running, entry: Word, inputs: Word, results: Word) -> None:
    """Runs the host code. The caller holds the context's mutex until it has read the results."""
    arena.count_call(context)
    context.status, mode = 0, enter_ieee_mode()
    call_at(context.host, context, entry, inputs, results)
    set_float_mode(mode)
    return_(context.status)


@procedure
def prepare(context: Running, entry: Word) -> None:
    """Takes the context's mutex, and runs `start_over`."""
    external("pthread_mutex_lock", context.mutex)
    status = start_over(context, entry)
    external("pthread_mutex_unlock", context.mutex)
    return_(status)


@procedure
def start_over(context: Running, entry: Word) -> None:
    """Initializes or resets, and frees the working memory. A reset keeps the small blocks."""
    status = run(context, entry, 0, 0)
    kept_bytes = where(entry.equals(Entry.RESET), word(arena.SMALL_BYTES), -1)
    arena.trim(context, kept_bytes, context.calls + 1)
    return_(status)


@procedure
def _launch(
    context: Running,
    function: Word,
    x: Word,
    y: Word,
    z: Word,
    stride: Word,
    workers: Word,
    number: Word,
    cycles: Word,
) -> None:
    with when(context.status):
        return_()
    start, dispatch = start_step(context), pool.Dispatch(context.dispatch.address)
    used = Variable(0)
    context.function, context.stride, context.across = function, stride, (x + stride - 1) / stride
    dispatch.x, dispatch.y, dispatch.z, total = x, y, z, context.across * y * z
    with when(workers.min(total) > 1):
        used.set(pool.share(context, total, workers.min(total)))
    with when(used.get().equals(0)):
        pool.run_workgroups(context, 0, total, context.scratch)
    record(context, Step.LAUNCH, number, used.get().max(1), start)
    context.cycles += cycles
    with when(context.cycles > _HOOK_CYCLES):
        context.cycles = 0
        consult_hook(context, 0)


@procedure
def _copy(context: Running, target: Word, source: Word, length: Word) -> None:
    with when(context.status.equals(0) & target.differs(source)):
        start = start_step(context)
        external("memmove", target, source, length)
        record(context, Step.COPY, target, length, start)


@procedure
def _fill(context: Running, target: Word, pattern: Word, length: Word) -> None:
    """Fills memory with a pattern that has been repeated to a whole word."""
    with when(context.status):
        return_()
    start, is_byte = start_step(context), pattern.equals((pattern & 0xFF) * _EACH_BYTE)
    with when(is_byte):
        external("memset", target, pattern & 0xFF, length)
    with when(~is_byte):
        for at in count(length / WORD):
            Pointer(target)[at].set(pattern)
        external("memcpy", target + (length & -WORD), Pointer.holding(pattern), length % WORD)
    record(context, Step.FILL, target, length, start)
