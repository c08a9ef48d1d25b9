"""A CPU thread's floating-point control register, which decides the fate of subnormal numbers.

Kernels keep subnormal numbers, as eager PyTorch does. The one exception is for CPUs on which
multiplying such a number takes a microcode assist of about 150 cycles: there, the long loops of
multiply-adds in contractions and attention treat them as zero. A dead channel of a trained model
would otherwise slow every tile that reads it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.mlir import emit
from tilewright.mlir.procedures import Word, assembly, word
from tilewright.mlir.records import Pointer

# Switching the mode and back drains the pipeline for some tens of cycles at most. With this many
# vector multiply-adds in between, at two a cycle, that costs about a hundredth of the time.
_LEAST_FLUSHED_STEPS = 4096


@dataclass(frozen=True)
class _Register:
    ieee: int
    """The value that keeps subnormal numbers, rounds to nearest and never traps."""
    flushing: int
    """The bits that treat subnormal operands and results as zero."""
    flags: int = 0
    """The bits that only record exceptions. Raising one is slow, so they are all set at once."""


# MXCSR with its FTZ and DAZ, and FPCR with its FZ.
_REGISTERS = {"x86_64": _Register(0x1F80, 0x8040, 0x3F), "aarch64": _Register(0, 1 << 24)}


def is_worth_flushing(steps: int | None) -> bool:
    """Tells whether `steps` vector multiply-adds hide a switch of mode. None is dynamic."""
    return steps is None or steps >= _LEAST_FLUSHED_STEPS


@dataclass(frozen=True)
class FloatMode:
    architecture: str
    slot: Pointer
    """A word on the stack, since x86 moves the register only through memory."""

    def read(self) -> Word:
        if self.architecture == "aarch64":
            return assembly("mrs $0, fpcr", "=r")
        assembly("stmxcsr ($0)", "r,~{memory}", self.slot)
        return Pointer(self.slot.address, 4).get()

    def write(self, mode: Word) -> None:
        if self.architecture == "aarch64":
            assembly("msr fpcr, $0", "r,~{memory}", mode)
        else:
            self.slot.set(mode)
            assembly("ldmxcsr ($0)", "r,~{memory}", self.slot)

    def switch(self, flushes: bool) -> None:
        register = _REGISTERS[self.architecture]
        self.write(word(register.ieee | register.flags | register.flushing * flushes))

    @contextmanager
    def keeping_subnormals(self) -> Iterator[None]:
        """Runs a whole kernel in IEEE mode. Our library has set that, but IREE's threads flush."""
        register, mode = _REGISTERS[self.architecture], self.read()
        is_other = (mode & ~register.flags).differs(register.ieee).value
        for _ in emit.when(is_other):
            self.switch(flushes=False)
        yield
        for _ in emit.when(is_other):
            self.write(mode)

    @contextmanager
    def switched(self, flushes: bool, is_needed: bool) -> Iterator[None]:
        """Flushes or keeps subnormal numbers inside the block, and does the opposite after it.

        LLVM keeps only memory accesses in order with a switch, so the code inside must load its
        operands and store its results.
        """
        if is_needed:
            self.switch(flushes)
        yield
        if is_needed:
            self.switch(not flushes)
