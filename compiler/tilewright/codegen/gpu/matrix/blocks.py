"""Blocks of operands in shared memory, swizzled so that no two lanes wait for the same bank.

A block is made of *cells* of 16 bits. One holds a float, or two bytes that follow along K, and the
instructions for bytes share out cells among the lanes just as those for floats do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.codegen.common import vectors
from tilewright.codegen.gpu.accesses import rounded
from tilewright.codegen.gpu.workgroups import Workgroup
from tilewright.mlir import arith, ir, memref, tensors
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.scalars import integer
from tilewright.targets.matrix_units import CELL_BYTES, MatrixUnit, Offset

CHUNK_BYTES = 16
"""The most bytes that a thread moves at a time."""
CHUNK = CHUNK_BYTES // CELL_BYTES
BANKS_BYTES = 128
"""The bytes that all the banks together serve in one cycle."""

# The bits of an offset that tell its chunk within the banks.
_SWIZZLED = BANKS_BYTES - CHUNK_BYTES
# wgmma swizzles whole addresses, so its blocks must start where the pattern does.
_PERIOD = BANKS_BYTES * BANKS_BYTES // CHUNK_BYTES

Position: TypeAlias = tuple[Index, Index]
"""A row and a column that differ from thread to thread."""


@dataclass(frozen=True)
class Layout:
    """The layout of `rows` by `depth` cells, in lines that run as the operand does in memory.

    Lines are cut into slabs of `width` cells. Within each 128 bytes, the number of a chunk is
    XORed with the number of those bytes, so the same chunk of eight lines lies in different banks.
    """

    rows: int
    depth: int
    along_k: bool
    width: int

    @property
    def lines(self) -> int:
        return self.rows if self.along_k else self.depth

    @property
    def slabs(self) -> int:
        return self.rows * self.depth // (self.lines * self.width)

    @property
    def line_bytes(self) -> int:
        return self.width * CELL_BYTES

    @property
    def slab_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def bytes(self) -> int:
        return self.slabs * self.slab_bytes

    def offset(self, row: IndexLike, k: IndexLike) -> Index:
        line, along = map(Index, (row, k) if self.along_k else (k, row))
        plain = line * self.line_bytes + along % self.width * CELL_BYTES
        twist = plain // BANKS_BYTES % (self.width // CHUNK) * CHUNK_BYTES
        return (plain ^ twist) + along // self.width * self.slab_bytes


@dataclass(frozen=True)
class Block:
    layout: Layout
    start: Index

    def address(self, own: Position, step: Offset) -> Index:
        """Returns the address of `own` plus `step`, which must have no bits in common.

        The swizzle is linear, so most of a step becomes a displacement in the instruction.
        """
        distance = self.layout.offset(*step).static
        assert distance is not None
        twisted = self.layout.offset(*own) ^ distance & _SWIZZLED
        return self.start + twisted + (distance & ~_SWIZZLED)


def steps_in_cell(element: ir.Type) -> int:
    return CELL_BYTES // tensors.byte_width(element)


def allocate(group: Workgroup, unit: MatrixUnit, size: int) -> Index:
    """Returns the address of `size` shared bytes. All callers get the same, and so take turns."""
    alignment = _PERIOD if unit.subgroups > 1 else BANKS_BYTES
    chunk = vectors.vector_of(CHUNK_BYTES // 4, integer(32))
    buffer = group.shared(chunk, (size + alignment) // CHUNK_BYTES)
    return Index(memref.extract_aligned_pointer_as_index(buffer)).ceildiv(alignment) * alignment


def position(number: Index, steps: Sequence[Offset]) -> Position:
    """Sums the steps that belong to the bits that are set in the number."""
    row, column = Index(0), Index(0)
    for at, (down, across) in enumerate(steps):
        bit = number // (1 << at) % 2
        row, column = row + bit * down, column + bit * across
    return row, column


def word(address: Index) -> ir.Value:
    """Narrows an address in shared memory to its 32 bits."""
    return arith.index_castui(integer(32), address.value)


def load(address: Index, of: ir.VectorType) -> ir.Value:
    return ir.Operation.create("llvm.load", [of], [_pointer(address)], _aligned(of)).result


def store(address: Index, value: ir.Value) -> None:
    ir.Operation.create("llvm.store", [], [value, _pointer(address)], _aligned(value.type))


def packed(values: ir.Value, element: ir.Type) -> ir.Value:
    """Narrows a vector to these elements, as words."""
    if isinstance(element, ir.IntegerType):
        narrow = arith.trunci(vectors.like(values, integer(element.width)), values)
    else:
        narrow = rounded(values, element)
    return vectors.recast(narrow, integer(32))


def _pointer(address: Index) -> ir.Value:
    shared = ir.Type.parse("!llvm.ptr<3>")
    return ir.Operation.create("llvm.inttoptr", [shared], [word(address)]).result


def _aligned(of: ir.VectorType) -> dict[str, ir.Attribute]:
    size = of.shape[0] * tensors.byte_width(of.element_type)
    return {"alignment": ir.IntegerAttr.get(integer(64), size)}
