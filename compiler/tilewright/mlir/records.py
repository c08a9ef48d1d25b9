"""Memory for `procedures`: pointers to integers, and records that read like C's structs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.mlir import ir, llvm
from tilewright.mlir.procedures import Word, WordLike, on_stack, pointer, word
from tilewright.mlir.scalars import Scalar, integer

WORD = 8


@dataclass(frozen=True)
class Pointer:
    """The address of an integer of `size` bytes, or of an array of them. Loads extend the sign."""

    address: Word
    size: int = WORD

    @staticmethod
    def on_stack(length: WordLike = 1) -> Pointer:
        return Pointer(Scalar(llvm.ptrtoint(integer(64), on_stack(integer(64), length))))

    @staticmethod
    def holding(*values: WordLike) -> Pointer:
        """Returns an array on the stack with these values."""
        array = Pointer.on_stack(max(1, len(values)))
        for at, value in enumerate(values):
            array[at].set(value)
        return array

    def __getitem__(self, position: WordLike) -> Pointer:
        offset = position * self.size if isinstance(position, int) else word(position) * self.size
        return Pointer(self.address + offset, self.size)

    def get(self) -> Word:
        return word(self.get_as(integer(8 * self.size)))

    def get_as(self, element: ir.Type) -> Scalar:
        return Scalar(llvm.load(element, pointer(self.address)))

    def set(self, value: WordLike) -> None:
        llvm.store(word(value).to(integer(8 * self.size)).value, pointer(self.address))

    # The rest are atomic and sequentially consistent. Each returns what the word held before.

    def peek(self) -> Word:
        order = llvm.AtomicOrdering.seq_cst
        return Scalar(llvm.load(integer(64), pointer(self.address), ordering=order, alignment=WORD))

    def exchange(self, value: WordLike) -> Word:
        return self._update(llvm.AtomicBinOp.xchg, value)

    def add(self, value: WordLike) -> Word:
        return self._update(llvm.AtomicBinOp.add, value)

    def _update(self, operation: llvm.AtomicBinOp, value: WordLike) -> Word:
        address, order = pointer(self.address), llvm.AtomicOrdering.seq_cst
        return Scalar(llvm.atomicrmw(operation, address, word(value).value, order))


class Record:
    """A struct at an address. Its fields lie in declared order, each at a multiple of its size."""

    SIZE: ClassVar[int] = 0

    def __init__(self, address: Word) -> None:
        self.address = address

    @classmethod
    def on_stack(cls, length: WordLike = 1) -> Self:
        words = -(-cls.SIZE // WORD)
        total = length * words if isinstance(length, int) else word(length) * words
        return cls(Pointer.on_stack(total).address)

    def __getitem__(self, position: WordLike) -> Self:
        return type(self)(self.address + word(position) * self.SIZE)


class _Member:
    def __init__(self, length: int = 1, size: int = WORD) -> None:
        self._length, self._size = length, size

    def __set_name__(self, owner: type[Record], _name: str) -> None:
        self.offset = owner.SIZE + -owner.SIZE % self._size
        owner.SIZE = self.offset + self._length * self._size

    def _pointer(self, record: Record) -> Pointer:
        return Pointer(record.address + self.offset, self._size)


class Field(_Member):
    """An integer in a record. Reading it emits a load, and assigning to it a store."""

    def __get__(self, record: Record, _owner: type) -> Word:
        return self._pointer(record).get()

    def __set__(self, record: Record, value: WordLike) -> None:
        self._pointer(record).set(value)


class Array(_Member):
    """A member that is used through a `Pointer`: an array, or a word that threads share."""

    def __get__(self, record: Record, _owner: type) -> Pointer:
        return self._pointer(record)
