"""What differs between x86-64 and Arm in the library."""

from tilewright.mlir.procedures import Word, architecture, assembly, word
from tilewright.mlir.records import Cell

# The values of MXCSR and FPCR that keep subnormal numbers, round to nearest and never trap.
_IEEE_MODE = {"x86_64": 0x1F80, "aarch64": 0}


def pause() -> None:
    assembly("pause" if architecture() == "x86_64" else "isb", "~{memory}")


def enter_ieee_mode() -> Word:
    """Sets the floating-point mode that kernels assume, and returns the thread's earlier one.

    Otherwise a result would depend on which thread computed it, since the caller may have any mode.
    """
    if architecture() == "x86_64":
        assembly("stmxcsr ($0)", "r,~{memory}", saved := Cell(Cell.on_stack().address, 4))
        mode = saved.get()
    else:
        mode = assembly("mrs $0, fpcr", "=r")
    set_float_mode(word(_IEEE_MODE[architecture()]))
    return mode


def set_float_mode(mode: Word) -> None:
    if architecture() == "x86_64":
        assembly("ldmxcsr ($0)", "r,~{memory}", Cell.holding(mode))
    else:
        assembly("msr fpcr, $0", "r,~{memory}", mode)
