"""The library's instructions that differ between x86-64 and Arm."""

from tilewright.codegen.common.float_mode import FloatMode
from tilewright.mlir.procedures import Word, architecture, assembly
from tilewright.mlir.records import Pointer


def pause() -> None:
    assembly("pause" if architecture() == "x86_64" else "isb", "~{memory}")


def enter_ieee_mode() -> Word:
    """Sets the floating-point mode that kernels assume, and returns the thread's earlier one.

    Otherwise a result would depend on which thread computed it, since the caller may have any mode.
    """
    register = FloatMode(architecture(), Pointer.on_stack())
    earlier = register.read()
    register.switch(flushes=False)
    return earlier


def set_float_mode(mode: Word) -> None:
    FloatMode(architecture(), Pointer.on_stack()).write(mode)
