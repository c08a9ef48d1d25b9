"""What differs between x86-64 and Arm in the library."""

from tilewright.mlir.procedures import Word, architecture, assembly
from tilewright.mlir.records import Cell

# The bits that make arithmetic treat subnormal numbers as zero: MXCSR's FTZ and DAZ, and FPCR's FZ.
_FLUSHING = {"x86_64": 0x8040, "aarch64": 1 << 24}


def pause() -> None:
    assembly("pause" if architecture() == "x86_64" else "isb", "~{memory}")


def flush_subnormals() -> Word:
    """They would slow a kernel a hundredfold. Gives the thread's earlier mode."""
    if architecture() == "x86_64":
        assembly("stmxcsr ($0)", "r,~{memory}", saved := Cell(Cell.on_stack().address, 4))
        mode = saved.get()
    else:
        mode = assembly("mrs $0, fpcr", "=r")
    set_float_mode(mode | _FLUSHING[architecture()])
    return mode


def set_float_mode(mode: Word) -> None:
    if architecture() == "x86_64":
        assembly("ldmxcsr ($0)", "r,~{memory}", Cell.holding(mode))
    else:
        assembly("msr fpcr, $0", "r,~{memory}", mode)
