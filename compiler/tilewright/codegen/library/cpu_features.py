"""Emits code that asks the processor for each row of the runtime's table of CPU features."""

from typing import Any

from tilewright.mlir.procedures import Variable, Word, architecture, assembly, external, when, word
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar
from tilewright_runtime.system.cpu import FEATURES, REQUEST_FOR_TILES, TILES

_REGISTERS = ("eax", "ebx", "ecx", "edx")
_OSXSAVE = 27
# The bits of XCR0 by which the system says that it saves the wider registers.
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE6}


def read_features() -> dict[str, Scalar]:
    """Returns, for each feature of this architecture, a bit that says whether the CPU has it."""
    keys = list(dict.fromkeys(each.register for each in FEATURES.values()))
    if architecture() == "aarch64":
        return _bits({key: external("getauxval", key) for key in keys if isinstance(key, int)})
    own = [key for key in keys if isinstance(key, tuple)]
    leaves = {leaf: _cpuid(*leaf) for leaf in dict.fromkeys(key[:2] for key in own)}
    registers = {key: leaves[key[:2]][_REGISTERS.index(key[2])].get() for key in own}
    has, saved = _bits(registers), Variable(0)
    with when(registers[1, 0, "ecx"] & 1 << _OSXSAVE):
        saved.set(assembly("xorl %ecx, %ecx; xgetbv", "={rax},~{rcx},~{rdx},~{flags}"))
    for name, mask in _SAVED_STATE.items():
        has[name] &= (saved.get() & mask).equals(mask)
    refusal = Variable(1)
    with when(has[TILES]):
        refusal.set(external("syscall", *REQUEST_FOR_TILES))
    has[TILES] = refusal.get().equals(0)
    return has


def _bits(registers: dict[Any, Word]) -> dict[str, Scalar]:
    own = {name: each for name, each in FEATURES.items() if each.register in registers}
    return {name: (registers[x.register] & 1 << x.bit).differs(0) for name, x in own.items()}


def _cpuid(leaf: int, subleaf: int) -> Pointer:
    registers = Pointer(Pointer.on_stack(2).address, size=4)
    stores = "; ".join(f"movl %{name}, {4 * at}($0)" for at, name in enumerate(_REGISTERS))
    clobbered = ",".join(f"~{{r{name[1:]}}}" for name in _REGISTERS)
    text = f"movq $1, %rax; movq $2, %rcx; cpuid; {stores}"
    assembly(text, f"r,r,r,{clobbered},~{{memory}}", registers, word(leaf), word(subleaf))
    return registers
