"""Plain addresses, for tables whose entries point into more than one buffer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.codegen.common import vectors
from tilewright.mlir import arith, ir, memref, tensors
from tilewright.mlir.emit import Index, IndexLike
from tilewright.mlir.procedures import pointer_type
from tilewright.mlir.scalars import integer

# In the constant indices of `llvm.getelementptr`, this stands for an operand.
_DYNAMIC_INDEX = -(2**31)


@dataclass(frozen=True)
class Pointer:
    value: ir.Value
    element: ir.Type

    @staticmethod
    def at(address: ir.Value, element: ir.Type) -> Pointer:
        return Pointer(_llvm("inttoptr", pointer_type(), address), element)

    @staticmethod
    def to(buffer: ir.Value) -> Pointer:
        address = arith.index_cast(integer(64), memref.extract_aligned_pointer_as_index(buffer))
        return Pointer.at(address, buffer.type.element_type)

    @property
    def address(self) -> ir.Value:
        return _llvm("ptrtoint", integer(64), self.value)

    def addresses(self, offsets: ir.Value) -> ir.Value:
        """Returns the addresses of the elements at a vector of i64 offsets."""
        size = arith.constant(integer(64), tensors.byte_width(self.element))
        base, size = (vectors.splat(x, offsets.type.shape[0]) for x in (self.address, size))
        return arith.addi(base, arith.muli(offsets, size))

    def as_type(self, element: ir.Type) -> Pointer:
        return replace(self, element=element)

    def plus(self, elements: IndexLike) -> Pointer:
        distance = arith.index_cast(integer(64), Index(elements).value)
        moved = _llvm(
            "getelementptr",
            pointer_type(),
            self.value,
            distance,
            elem_type=ir.TypeAttr.get(self._bits),
            rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        )
        return replace(self, value=moved)

    def scalar(self, column: IndexLike, skip: int = 0) -> ir.Value:
        return self.plus(Index(column) + skip).load()

    def load(self, width: int | None = None) -> ir.Value:
        of = self._bits if width is None else vectors.vector_of(width, self._bits)
        loaded = _llvm("load", of, self.value, alignment=self._alignment)
        if self._bits == self.element:
            return loaded
        return arith.bitcast(vectors.like(loaded, self.element), loaded)

    def store(self, value: ir.Value) -> None:
        if self._bits != self.element:
            value = arith.bitcast(vectors.like(value, self._bits), value)
        ir.Operation.create("llvm.store", [], [value, self.value], {"alignment": self._alignment})

    @property
    def _bits(self) -> ir.Type:
        """The element type to load and store. IREE keeps short floats in memory as integers."""
        return integer(self.element.width) if self.element.width <= 16 else self.element

    @property
    def _alignment(self) -> ir.Attribute:
        return ir.IntegerAttr.get(integer(64), min(4, tensors.byte_width(self.element)))


def _llvm(name: str, result: ir.Type, *operands: ir.Value, **settings: ir.Attribute) -> ir.Value:
    return ir.Operation.create(f"llvm.{name}", [result], operands, settings).result
