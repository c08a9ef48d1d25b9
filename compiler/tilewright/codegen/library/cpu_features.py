"""Asks the processor for the features that `tilewright_runtime.system.cpu` checks in Python."""

from tilewright.mlir.procedures import Variable, Word, architecture, assembly, external, when, word
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar
from tilewright_runtime.system.cpu import REQUEST_FOR_TILES, TILES

_EAX, _EBX, _ECX, _EDX = range(4)
# By leaf and subleaf of cpuid, and register: the bit of each feature, under LLVM's name.
_CPUID = {
    (1, 0, _ECX): {"fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512fp16": 23, TILES: 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6},
}
_OSXSAVE = 27
# The bits of XCR0 by which the system says that it saves the wider registers.
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE6}
# By AT_HWCAP and AT_HWCAP2.
_HWCAP = {
    16: {"fullfp16": 10, "dotprod": 20, "sve": 22, "fp16fml": 23},
    26: {"sve2": 1, "i8mm": 13, "bf16": 14},
}


def read_features() -> dict[str, Scalar]:
    """Whether this CPU has each."""
    if architecture() == "aarch64":
        return _bits([(external("getauxval", entry), bits) for entry, bits in _HWCAP.items()])
    leaves = {key: _cpuid(*key) for key in dict.fromkeys(key[:2] for key in _CPUID)}
    has = _bits([(leaves[key[:2]][key[2]].get(), bits) for key, bits in _CPUID.items()])
    saved = Variable(0)
    with when(leaves[1, 0][_ECX].get() & 1 << _OSXSAVE):
        saved.set(assembly("xorl %ecx, %ecx; xgetbv", "={rax},~{rcx},~{rdx},~{flags}"))
    for name, mask in _SAVED_STATE.items():
        has[name] &= (saved.get() & mask).equals(mask)
    refusal = Variable(1)
    with when(has[TILES]):
        refusal.set(external("syscall", *REQUEST_FOR_TILES))
    has[TILES] = refusal.get().equals(0)
    return has


def _bits(registers: list[tuple[Word, dict[str, int]]]) -> dict[str, Scalar]:
    return {
        name: (value & 1 << bit).differs(0)
        for value, bits in registers
        for name, bit in bits.items()
    }


def _cpuid(leaf: int, subleaf: int) -> Pointer:
    registers, names = Pointer(Pointer.on_stack(2).address, size=4), ("eax", "ebx", "ecx", "edx")
    stores = "; ".join(f"movl %{name}, {4 * at}($0)" for at, name in enumerate(names))
    clobbered = ",".join(f"~{{r{name[1:]}}}" for name in names)
    text = f"movq $1, %rax; movq $2, %rcx; cpuid; {stores}"
    assembly(text, f"r,r,r,{clobbered},~{{memory}}", registers, word(leaf), word(subleaf))
    return registers
