"""The instructions for AMX tiles: eight registers, each of 16 rows of one cache line."""

import numpy as np

from tilewright.codegen.common import vectors
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.pointers import Pointer
from tilewright.mlir import arith, emit, ir, llvm, tensors
from tilewright.mlir.scalars import integer
from tilewright.targets.microkernels import TILE_ROWS
from tilewright.targets.table import CACHE_LINE
from tilewright_runtime.system.cpu import REQUEST_FOR_TILES

_REGISTERS = 8
# The operand of ldtilecfg: the palette, each tile's row bytes from byte 16, its rows from 48.
_CONFIGURATION = np.zeros(CACHE_LINE, np.int8)
_CONFIGURATION[0] = 1
_CONFIGURATION[16 : 16 + 2 * _REGISTERS : 2] = CACHE_LINE
_CONFIGURATION[48 : 48 + _REGISTERS] = TILE_ROWS


def prepare(line: Pointer) -> None:
    """Configures the thread's registers, unless they are as we left them. Overwrites the `line`.

    Linux lets a process use them only once it has asked. We ask here, so that any host can run the
    kernel; a thread that has our configuration has been here before.
    """
    line, kind = line.as_type(integer(8)), vectors.vector_of(CACHE_LINE, integer(8))
    wanted = arith.ConstantOp(kind, ir.DenseElementsAttr.get(_CONFIGURATION, type=kind)).result
    _call("llvm.x86.sttilecfg", line.value)
    differs = arith.cmpi(arith.CmpIPredicate.ne, line.load(CACHE_LINE), wanted)
    for _ in emit.when(vectors.any_lane(differs)):
        request = [arith.constant(integer(64), each) for each in REQUEST_FOR_TILES]
        registers = "={rax},0,{rdi},{rsi},~{rcx},~{r11},~{memory}"
        llvm.InlineAsmOp(integer(64), request, "syscall", registers, has_side_effects=True)
        line.store(wanted)
        _call("llvm.x86.ldtilecfg", line.value)


def zero(register: int) -> None:
    _call("llvm.x86.tilezero", register)


def load(register: int, corner: Matrix, is_streamed: bool = False) -> None:
    """Loads a tile. A streamed one is not read again soon, and so should displace little in L1."""
    _call(f"llvm.x86.tileloadd{'t1' * is_streamed}64", register, *_address_and_stride(corner))


def store(register: int, corner: Matrix) -> None:
    _call("llvm.x86.tilestored64", register, *_address_and_stride(corner))


def multiply(intrinsic: str, acc: int, lhs: int, rhs: int) -> None:
    _call(intrinsic, acc, lhs, rhs)


def _address_and_stride(corner: Matrix) -> list[ir.Value]:
    assert corner.rows.stride is not None
    stride = corner.rows.stride.evaluate(corner.sizes) * tensors.byte_width(corner.element)
    first = Pointer.to(corner.buffer).plus(corner.base)
    return [first.value, arith.index_cast(integer(64), stride.value)]


def _call(intrinsic: str, *operands: ir.Value | int) -> None:
    values = (arith.constant(integer(8), x) if isinstance(x, int) else x for x in operands)
    vectors.call_intrinsic(intrinsic, list(values), [])
