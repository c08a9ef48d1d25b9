"""A program's working memory on the device.

The pool could serve each call anew. Blocks are kept all the same, since a graph whose addresses
stay the same can be replayed as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright_runtime.backends.cuda.memory import Block, CudaMemory
from tilewright_runtime.backends.native.abi import Step

# A block serves a request of half its size or more, or any request if it is no larger than this.
_SMALL_BYTES = 1 << 20
# A block that so many calls in a row have not used goes back to the pool.
_CALLS_KEPT = 16


@dataclass(eq=False)
class _Kept:
    kind: int
    block: Block
    last_call: int


class Arena:
    def __init__(self, memory: CudaMemory) -> None:
        self._memory, self._calls = memory, 0
        self._kept: list[_Kept] = []

    def acquire(
        self, kind: int, size: int, live: Sequence[int], submit: Callable[[], None] | None = None
    ) -> int:
        """Returns the address of a block that holds none of the live addresses.

        `submit` sends off the queued launches, which may use a block that is about to be freed.
        """
        outgrown = None
        for each in self._kept:
            if each.kind == kind and not (
                live and holds_any(each.block.address, each.block.size, live)
            ):
                if size <= each.block.size <= max(2 * size, _SMALL_BYTES):
                    each.last_call = self._calls
                    return each.block.address
                if each.block.size < size:
                    outgrown = each
        if outgrown:
            if submit:
                submit()
            self._kept.remove(outgrown)
        memory = self._memory
        block = memory.allocate_pinned(size) if kind == Step.STAGING else memory.allocate(size)
        self._kept.append(_Kept(kind, block, self._calls))
        return block.address

    def end_call(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_KEPT == 0:
            oldest = self._calls - _CALLS_KEPT
            self._kept = [each for each in self._kept if each.last_call >= oldest]

    def clear(self) -> None:
        self._kept = []


def holds_any(start: int, size: int, addresses: Sequence[int]) -> bool:
    """Tells whether a block holds any of the addresses. An empty tensor may lie at its end."""
    return any(start <= each <= start + size for each in addresses)
