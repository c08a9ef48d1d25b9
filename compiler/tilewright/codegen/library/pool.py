"""The thread pool. The caller works too, and all the programs of a process share the workers.

A dispatch's workgroups are dealt out as a range for each thread, so that from call to call a thread
meets the same weights in its own cache. A thread that has finished its range takes from the others.
The caller waits for the workgroups, not for the workers, so a worker that is asleep or preempted
delays nobody unless it holds one.
"""

from tilewright.codegen.library.cpus import read_affinity
from tilewright.codegen.library.machine import enter_ieee_mode, pause
from tilewright.codegen.library.session import Running, now
from tilewright.mlir.procedures import (
    Variable,
    Word,
    as_int,
    call_at,
    count,
    external,
    forever,
    procedure,
    return_,
    when,
    zeros,
)
from tilewright.mlir.records import WORD, Array, Field, Pointer, Record
from tilewright.mlir.scalars import Scalar
from tilewright_runtime.backends.native.abi import MASK_BYTES, MAX_THREADS

SCRATCH_BYTES = 2 << 20
"""The scratch memory of each thread. No schedule needs over half, and untouched pages are free."""

# An idle worker spins for this long before it sleeps. That spans the Python between two calls.
_SPIN_NANOSECONDS = 1_000_000
# After so many pauses, a few microseconds, a waiting thread offers its core to other processes.
_PAUSES = 128
# A range is claimed in at most this many chunks, however small its workgroups are.
_CHUNKS = 16
_SIG_BLOCK, _LOW = 0, 2**32 - 1
# Words that different threads write are kept two cache lines apart: CPUs fetch lines in pairs.
_APART = 16


class _Thread(Record):
    """One participant in a dispatch. The calling thread is number 0, and the workers follow."""

    range = Array(_APART)
    """The thread's share: the next workgroup in the lower 32 bits, and the end in the upper."""
    is_asleep = Array()
    semaphore = Array(4)
    scratch = Field()
    _padding = Array(_APART - 6)


class _Pool(Record):
    holder = Array(_APART)
    """The process of the thread that is using the pool, or 0."""
    finished = Array(_APART)
    context = Field()
    participants = Array()
    chunk = Array()
    process = Field()
    """The id of the process that started the workers. The child of a fork starts its own."""
    workers = Field()
    most_threads = Field()
    has_mask = Field()
    loader = Field()
    """The id of the process that last called `set_cpus`."""
    _padding = Array(_APART - 8)
    mask = Array(MASK_BYTES // WORD)
    loaders_affinity = Array(MASK_BYTES // WORD)
    threads = Array(MAX_THREADS * _Thread.SIZE // WORD)

    def thread(self, number: Word) -> _Thread:
        return _Thread(self.threads.address)[number]


class Workgroup(Record):
    """IREE's `iree_hal_executable_workgroup_state_v0_t`."""

    x = Field(size=4)
    y = Field(size=4)
    z = Field(size=4)
    processor = Field(size=4)
    scratch = Field()
    scratch_bytes = Field()


class Dispatch(Record):
    """IREE's `iree_hal_executable_dispatch_state_v0_t`. Kernels read no other of its fields."""

    _sizes = Array(3, size=4)
    x = Field(size=4)
    y = Field(size=4)
    z = Field(size=4)
    constants = Field()
    bindings = Field()
    lengths = Field()


def _pool() -> _Pool:
    return _Pool(zeros("pool", _Pool.SIZE))


@procedure
def set_cpus(mask: Word) -> None:
    """Sets the affinity of the workers that start from now on. With 0 they take their creator's."""
    pool = _pool()
    with when(mask):
        external("memcpy", pool.mask, mask, MASK_BYTES)
    read_affinity(pool.loaders_affinity)
    pool.has_mask, pool.loader = mask.differs(0), as_int(external("getpid"))
    pool.most_threads = MAX_THREADS


@procedure
def run_workgroups(context: Running, first: Word, end: Word, scratch: Word) -> None:
    own, dispatch = Workgroup.on_stack(), Dispatch(context.dispatch.address)
    own.processor, own.scratch, own.scratch_bytes = 0, scratch, SCRATCH_BYTES
    for number in count(end, first):
        row = number / context.across
        x = number % context.across * context.stride
        own.x, own.y, own.z = x, row % dispatch.y, row / dispatch.y
        call_at(context.function, context.environment, dispatch, own)


@procedure
def share(context: Running, total: Word, wanted: Word) -> None:
    """Runs workgroups on up to `wanted` threads. Returns how many, or 0 if the pool is busy."""
    pool, process = _pool(), as_int(external("getpid"))
    # A holder of another process was interrupted by a fork, and will never let go.
    with when(pool.holder.exchange(process).equals(process)):
        return_(0)
    with when(pool.process.differs(process)):
        _adopt_process(process)
    wanted = wanted.min(pool.most_threads)
    with forever() as leave_if:
        leave_if(pool.workers + 1 >= wanted)
        leave_if(_start_worker(pool.workers + 1).equals(0))
        pool.workers += 1
    threads, pool.context = wanted.min(pool.workers + 1), context
    pool.finished.set(0)
    pool.participants.set(threads)
    pool.chunk.set((total / (threads * _CHUNKS)).max(1))
    for number in count(threads):
        first, end = (total * each / threads for each in (number, number + 1))
        (thread := pool.thread(number)).range.exchange(end << 32 | first)
        with when(thread.is_asleep.peek()), when(thread.is_asleep.exchange(0)):
            external("sem_post", thread.semaphore)
    _take_part(0, context.scratch)
    with forever():
        for _ in count(_PAUSES):
            with when(pool.finished.peek().equals(total)):
                pool.holder.exchange(0)
                return_(threads)
            pause()
        external("sched_yield")


@procedure
def _adopt_process(process: Word) -> None:
    """Prepares the pool for its first use in a process.

    If the child of a fork has chosen another affinity, then neither its parent's CPUs nor its
    parent's number of threads hold for it.
    """
    pool, own = _pool(), Pointer.on_stack(MASK_BYTES // WORD)
    for number in count(pool.workers + 1, 1):
        external("free", pool.thread(number).scratch)
    external("memset", pool.threads, 0, MAX_THREADS * _Thread.SIZE)
    pool.process, pool.workers, pool.most_threads = process, 0, MAX_THREADS
    with when(pool.loader.differs(process)):
        allowed = read_affinity(own)
        with when(as_int(external("memcmp", own, pool.loaders_affinity, MASK_BYTES))):
            pool.has_mask, pool.most_threads = 0, allowed


_adopt_process.is_inlinable = False


def _has_work(claim: Word) -> Scalar:
    return (claim & _LOW) < (claim >> 32)


@procedure
def _take_part(own: Word, scratch: Word) -> None:
    """Claims and runs workgroups: first the thread's own, and then those of the others.

    A late thread may meet the next dispatch here, so it reads nothing of one before its claim.
    """
    pool, finished = _pool(), Variable(0)
    threads, chunk = pool.participants.peek(), pool.chunk.peek()
    for distance in count(threads):
        victim = pool.thread((own + distance) % threads)
        with forever() as leave_if:
            leave_if(~_has_work(victim.range.peek()))
            leave_if(~_has_work(claim := victim.range.add(chunk)))
            end = ((first := claim & _LOW) + chunk).min(claim >> 32)
            run_workgroups(pool.context, first, end, scratch)
            finished.set(finished.get() + end - first)
    with when(finished.get()):
        pool.finished.add(finished.get())


@procedure
def _start_worker(number: Word) -> None:
    """Starts a worker, or returns 0 if the system has no more threads or no memory."""
    thread, handle = _pool().thread(number), Pointer.on_stack()
    thread.scratch = external("malloc", SCRATCH_BYTES)
    with when(thread.scratch):
        external("sem_init", thread.semaphore, 0, 0)
        with when(as_int(external("pthread_create", handle, 0, _work, number)).equals(0)):
            external("pthread_setname_np", handle.get(), "tilewright")
            external("pthread_detach", handle.get())
            return_(1)
        external("free", thread.scratch)


@procedure
def _work(number: Word) -> None:
    pool, signals = _pool(), Pointer.on_stack(16)
    external("sigfillset", signals)
    external("pthread_sigmask", _SIG_BLOCK, signals, 0)
    with when(pool.has_mask):
        external("sched_setaffinity", 0, MASK_BYTES, pool.mask)
    enter_ieee_mode()
    with forever():
        _wait_for_work(thread := pool.thread(number))
        _take_part(number, thread.scratch)


@procedure
def _wait_for_work(thread: _Thread) -> None:
    deadline = Variable(0)
    with forever() as leave_if:
        for _ in count(_PAUSES):
            with when(_has_work(thread.range.peek())):
                return_()
            pause()
        with when(deadline.get().equals(0)):
            deadline.set(now() + _SPIN_NANOSECONDS)
        leave_if(now() > deadline.get())
        external("sched_yield")
    # Either this thread sees the range, or the caller sees the flag. Whoever clears the flag
    # decides whether the semaphore is posted.
    thread.is_asleep.exchange(1)
    with when(_has_work(thread.range.peek())), when(thread.is_asleep.exchange(0)):
        return_()
    external("sem_wait", thread.semaphore)
