"""A context's memory: a list of blocks that are kept from one call to the next.

Nothing is freed explicitly. With each request, the host code passes the addresses that it will
still use, and any block of the right kind that holds none of them may be handed out again. The
kinds are the steps of a trace that allocate: transient, result, argument and persistent memory.

The block of a result is lent to Python, and reused once the result is gone, since a new block would
cost a page fault for every page of a large result.

A large block is discarded by a reset, or once a run of calls has had little use for it.
"""

from collections.abc import Iterator

from tilewright.codegen.common.context import ALIGNMENT
from tilewright.codegen.library.session import Running, consult_hook, fail, record, start_step
from tilewright.mlir.procedures import (
    Variable,
    Word,
    as_int,
    count,
    external,
    forever,
    procedure,
    return_,
    when,
)
from tilewright.mlir.records import Array, Field, Pointer, Record
from tilewright.mlir.scalars import Scalar, where
from tilewright_runtime.backends.limits import SURELY_FREE_BYTES
from tilewright_runtime.backends.native.abi import Status, Step

# A result keeps its whole block alive, so its block must be smaller than 2 * (size + this).
_SLACK = 2048
# In `y = program(x)`, the last result lives until the next call has returned.
_CALLS_KEPT = 2
# A large block is discarded if so many calls in a row have needed less than a quarter of it. Its
# page faults then recur at most once in that many calls.
_IDLE_CALLS = 16
SMALL_BYTES = 1 << 20
"""The size up to which a block is always kept, since freeing it would save little memory."""
# As `last_needed`, this keeps a block that has given up its pages from being discarded again.
_EMPTIED = 2**63 - 1
_MADV_DONTNEED = 4


class Block(Record):
    """The header of a block, which lies in the cache line before its data."""

    next = Field()
    allocation = Field()
    """The address that malloc returned, before alignment."""
    capacity = Field()
    kind = Field()
    holders = Array()
    """The atomic reference count: of the arena, and of each Python result or C input in it."""
    age = Field()
    """The number of calls that have ended since it was last handed out."""
    last_needed = Field()
    """The number of the last call that needed a quarter of it or more."""

    @property
    def data(self) -> Word:
        return self.address + ALIGNMENT

    def holds(self, address: Word) -> Scalar:
        """Tests whether an address is in the block. An empty tensor may lie at its very end."""
        return (self.data <= address) & (address <= self.data + self.capacity)


def blocks_of(context: Running) -> Iterator[Block]:
    """Emits a loop over the arena's blocks. The loop's body may free its block."""
    cursor = Variable(context.blocks)
    with forever() as leave_if:
        leave_if((address := cursor.get()).equals(0))
        cursor.set(Block(address).next)
        yield Block(address)


@procedure
def acquire(context: Running, kind: Word, size: Word, live: Pointer, live_count: Word) -> None:
    """Returns aligned memory, or 0 once the call has failed. Persistent memory starts as zeros."""
    with when(context.status):
        return_(0)
    start, best = start_step(context), Variable(0)
    best_capacity = Variable(where(kind.equals(Step.RESULT), (size + _SLACK) * 2, 2**63 - 1))
    for block in blocks_of(context):
        fits = (size <= block.capacity) & (block.capacity < best_capacity.get())
        with when(fits), when(_can_serve(block, kind, live, live_count)):
            best.set(block)
            best_capacity.set(block.capacity)
    with when(best.get().equals(0)):
        best.set(_grow(context, kind, size, live, live_count))
        with when(context.status):
            return_(0)
    chosen = Block(best.get())
    chosen.age = 0
    with when((size >= chosen.capacity >> 2) | chosen.last_needed.equals(_EMPTIED)):
        chosen.last_needed = context.calls
    record(context, kind, chosen.data, size, start)
    return_(chosen.data)


@procedure
def release(context: Running, address: Word, size: Word) -> None:
    """Records a release in the trace. The arena itself learns of it from the live addresses."""
    record(context, Step.RELEASE, address, size, start_step(context))


@procedure
def discard_old_results(context: Running) -> None:
    """Ages the blocks after a call and drops those of old results, so that the list stays short."""
    for block in blocks_of(context):
        block.age += 1
        with when(block.kind.equals(Step.RESULT) & (block.age > _CALLS_KEPT)):
            discard(context, block)


def count_call(context: Running) -> None:
    """Starts a call, and now and then discards the large blocks that recent calls did not need."""
    context.calls += 1
    with when((context.calls & _IDLE_CALLS - 1).equals(0)):
        trim(context, SMALL_BYTES, context.calls - _IDLE_CALLS)


@procedure
def trim(context: Running, kept_bytes: Word, kept_since: Word) -> None:
    """Discards the working memory, but for small blocks and those needed since a given call."""
    for block in blocks_of(context):
        is_spare = (block.capacity > kept_bytes) & (block.last_needed < kept_since)
        with when(is_spare & block.kind.differs(Step.PERSISTENT)):
            discard(context, block)


trim.is_inlinable = False


@procedure
def discard(context: Running, block: Block) -> None:
    """Takes a block out of the arena. Its memory is freed once nothing else refers to it.

    A caller in C may pass the address of any earlier result again, and the library must tell that
    from a buffer of the caller's. So such a block gives up its pages, but keeps its addresses.
    """
    with when(_stays_allocated(context, block.kind)):
        page = as_int(external("getpagesize"))
        start, end = (block.data + page - 1) & -page, (block.data + block.capacity) & -page
        with when(block.holders.peek().equals(1) & (start < end)):
            external("madvise", start, end - start, _MADV_DONTNEED)
            block.last_needed = _EMPTIED
        return_()
    with when(context.blocks.equals(block.address)):
        context.blocks = block.next
    for each in blocks_of(context):
        with when(each.next.equals(block.address)):
            each.next = block.next
    let_go(block)


@procedure
def let_go(block: Block) -> None:
    """Drops one hold on a block, and frees it with the last. It needs no lock and no context."""
    with when(block.holders.add(-1).equals(1)):
        external("free", block.allocation)


def _stays_allocated(context: Running, kind: Word) -> Scalar:
    return context.keeps_result_addresses.differs(0) & kind.equals(Step.RESULT)


@procedure
def _can_serve(block: Block, kind: Word, live: Pointer, live_count: Word) -> None:
    with when(block.kind.differs(kind) | kind.equals(Step.PERSISTENT)):
        return_(0)
    with when(block.holders.peek() > 1):
        return_(0)
    for at in count(live_count):
        with when(block.holds(live[at].get())):
            return_(0)
    return_(1)


@procedure
def _grow(context: Running, kind: Word, size: Word, live: Pointer, live_count: Word) -> None:
    """Returns a new block, which takes the place of the largest free one that is too small."""
    outgrown, capacity = Variable(0), Variable(0)
    for block in blocks_of(context):
        is_closer = (capacity.get() <= block.capacity) & (block.capacity < size)
        with when(is_closer), when(_can_serve(block, kind, live, live_count)):
            outgrown.set(block)
            capacity.set(block.capacity)
    with when(outgrown.get()):
        discard(context, outgrown.get())
    # Blocks that stay allocated must at least double, or a growing result would pile them up.
    least = where(_stays_allocated(context, kind), capacity.get() * 2, 0)
    return_(_allocate(context, kind, size, least))


_grow.is_inlinable = False


@procedure
def _allocate(context: Running, kind: Word, size: Word, least: Word) -> None:
    """Adds a block of `size` or `least` bytes, rounded up since kernels read whole cache lines."""
    capacity, allocation = (size.max(least) + (ALIGNMENT - 1)) & -ALIGNMENT, Variable(0)
    with when(kind.equals(Step.PERSISTENT)):
        allocation.set(external("calloc", capacity + 2 * ALIGNMENT, 1))
    with when(kind.differs(Step.PERSISTENT) & (size >= 0) & (capacity >= 0)):
        with when(size > SURELY_FREE_BYTES):
            consult_hook(context, size)  # Python may refuse a size that the machine lacks
        with when(context.status):
            return_(0)
        allocation.set(external("malloc", capacity + 2 * ALIGNMENT))
    with when(allocation.get().equals(0)):
        fail(context, Status.OUT_OF_MEMORY, "%ld bytes of memory are not available", size, 0)
        return_(0)
    block = Block((allocation.get() + (ALIGNMENT - 1)) & -ALIGNMENT)
    block.next, block.allocation, block.capacity = context.blocks, allocation.get(), capacity
    block.kind, block.last_needed, context.blocks = kind, context.calls, block
    block.holders.set(1)
    return_(block)
