"""What instructions and memory cost on each processor. The loop scheduler reads these numbers.

They only have to rank schedules, so they are rounded from the vendors' tables of throughput.
"""

from dataclasses import dataclass, replace

from tilewright.targets.gpus import Gpu
from tilewright.targets.table import KIB, MAX_SCRATCH_BYTES, Cpu


@dataclass(frozen=True)
class Costs:
    """A processor's prices, in cycles of one core. An instruction takes a whole register."""

    lanes: int
    """The number of f32 elements in a register."""
    registers: int
    cache_bytes: int
    """The size up to which a tensor is still in the core's caches when the next kernel reads it."""
    l1_bytes: int = 32 * KIB
    instruction: float = 0.5
    latency: float = 4
    """The latency of an addition or a multiplication of floats."""
    window: int = 48
    """The size of the out-of-order window, in which the core finds independent instructions."""
    division: float = 0.5
    """The price of one lane of a division or a square root of f32."""
    gather: float = 0.75
    """The price of one lane of a gather."""
    scatter: float = 1.5
    """The price of one lane of a scatter."""
    near_bytes: float = 32
    """The bytes that arrive in a cycle from a core's own caches."""
    far_bytes: float = 8
    """The bytes that arrive in a cycle from the shared cache or from memory, in a long stream."""
    miss: float = 12
    """The price of a far cache line that no prefetcher foresaw, with several such under way."""
    streams: int = 32
    """The number of address sequences that the hardware prefetchers can follow."""
    launch: float = 300
    """The price of one more kernel."""

    @property
    def scratch_bytes(self) -> int:
        """The most scratch that a kernel may ask for: all of L2, which is twice `cache_bytes`."""
        return min(2 * self.cache_bytes, MAX_SCRATCH_BYTES)

    def traffic(self, size: float) -> float:
        """Returns the cycles that it takes to read or write a tensor of `size` bytes."""
        return size / (self.near_bytes if size <= self.cache_bytes else self.far_bytes)


# A GPU does about twenty operations in the time that it reads a byte, and a launch takes as long as
# reading two megabytes.
_GPU = Costs(32, 255, 0, instruction=1, division=0.25, gather=0.25, far_bytes=1.6, launch=1 << 20)

ANY_CPU = Costs(8, 16, 256 * KIB)
"""The costs for decisions that depend too little on the processor to ask which it is."""


def costs_of(processor: Cpu | Gpu) -> Costs:
    if isinstance(processor, Gpu):
        return _GPU
    unit = processor.vectors
    costs = Costs(unit.lanes, unit.registers, processor.l2_bytes // 2)
    return costs if processor.has_fast_gathers else replace(costs, gather=2.5, scatter=4)
