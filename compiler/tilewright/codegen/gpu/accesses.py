"""Gives a finished kernel's vector accesses the forms that a GPU has.

A load or a store of a whole quad whose address is a multiple of 4 becomes one wide instruction.
Any other becomes an access for each lane: a GPU faults on a wide one that is not aligned.
"""

import math

from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings, Word
from tilewright.mlir import arith, attributes, emit, ir, memref, ops, tensors, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright_runtime.backends.limits import MAX_ELEMENTS
from tilewright_runtime.format.gpu_info import VULKAN

_LOADS = ("vector.load", "vector.maskedload", "vector.gather")
_STORES = ("vector.store", "vector.maskedstore", "vector.scatter")
_KEEP_FACTORS = ("addi", "subi", "minui", "maxui", "remui")


class GpuBindings(Bindings):
    """Bindings whose buffers start at a multiple of a quad's size, as `fit-buffers` ensures."""

    ANY_LENGTH = MAX_ELEMENTS

    def __init__(self, function: ir.Operation, words: list[Word], api: str) -> None:
        super().__init__(function, words)
        self._api = api
        self._zero: ir.Value | None = None

    def to_bf16(self, value: ir.Value) -> ir.Value:
        if self._api == VULKAN:
            return super().to_bf16(value)
        narrow, bits = (vectors.like(value, x) for x in (ir.BF16Type.get(), integer(16)))
        halves = ir.Operation.create("llvm.bitcast", [bits], [rounded(value, ir.BF16Type.get())])
        return arith.bitcast(narrow, halves.result)

    def count_words(self, of: ir.Type) -> int:
        """Counts a scalar's constants. A size takes one, as Vulkan may have room for only 32."""
        return 1 if isinstance(of, ir.IndexType) else super().count_words(of)

    def in_vectors(self, buffer: ir.Value, of: ir.VectorType) -> ir.Value:
        number = attributes.get(buffer.owner, "binding")
        return self.binding(number, of, of.shape[0] * tensors.byte_width(of.element_type))

    def unseen_zero(self) -> ir.Value:
        if self._zero is None:
            with self.top:
                self._zero = self.load_word(Word(None))
        return self._zero


def rounded(values: ir.Value, element: ir.Type) -> ir.Value:
    """Narrows floats by the GPU's instruction. IREE would round `arith.truncf` in software."""
    return ir.Operation.create("llvm.fptrunc", [vectors.like(values, element)], [values]).result


def lower_accesses(function: ir.Operation, bindings: GpuBindings) -> None:
    factors: dict[ir.Value, int] = {}
    for op in ops.walk(function, *_LOADS, *_STORES):
        stored = None if op.name in _LOADS else op.opview.valueToStore
        of = op.result.type if stored is None else stored.type
        buffer, address = op.opview.base, op.operands[2 if op.name == "vector.store" else 1]
        is_plain = op.name in ("vector.load", "vector.store")
        with ops.before(op):
            if is_plain and _factor(address, factors) % of.shape[0] == 0:
                wide, at = bindings.in_vectors(buffer, of), [(Index(address) // of.shape[0]).value]
                results = [memref.load(wide, at)] if stored is None else []
                if stored is not None:
                    memref.store(stored, wide, at)
            else:
                results = _by_lane(op, buffer, Index(address), of, stored)
            ops.replace(op, results)


def lower_fences(function: ir.Operation, bindings: GpuBindings) -> None:
    """Replaces each fence by an XOR with a runtime zero, across which no compiler can fuse."""
    for op in ops.walk(function, "llvm.call_intrinsic"):
        if attributes.get(op, "intrin") != vectors.FENCE:
            continue
        (value,) = op.operands
        with ops.before(op):
            bits = arith.bitcast(
                vectors.like(value, integer(tensors.element_type(value).width)), value
            )
            zero = Scalar(bindings.unseen_zero()).to(tensors.element_type(bits)).value
            if isinstance(value.type, ir.VectorType):
                zero = vectors.splat(zero, value.type.shape[0])
            ops.replace(op, [arith.bitcast(value.type, arith.xori(bits, zero))])


def _by_lane(
    op: ir.Operation, buffer: ir.Value, start: Index, of: ir.VectorType, stored: ir.Value | None
) -> list[ir.Value]:
    width, view = of.shape[0], op.opview
    is_apart = op.name in ("vector.gather", "vector.scatter")
    offsets = map(vectors.as_index, vectors.lanes_of(op.operands[2])) if is_apart else range(width)
    addresses = [[(start + each).value] for each in offsets]
    is_masked = op.name not in ("vector.load", "vector.store")
    guards: list[emit.Condition] = vectors.lanes_of(view.mask) if is_masked else [True] * width
    if stored is not None:
        for value, address, guard in zip(vectors.lanes_of(stored), addresses, guards, strict=True):
            for _ in emit.when(guard):
                memref.store(value, buffer, address)
        return []

    def load(address: list[ir.Value], guard: emit.Condition) -> ir.Value:
        zero = tensors.zero(of.element_type)
        return emit.changed_if(guard, [zero], lambda _: [memref.load(buffer, address)])[0]

    return [vector.from_elements(of, list(map(load, addresses, guards)))]


def _factor(index: ir.Value, known: dict[ir.Value, int]) -> int:
    """Finds a number that divides the index in every call. It is 0 only for a constant 0."""
    if index not in known:
        op = ops.producer(index)
        if op is None:
            loop = index.owner.owner.operation
            is_counter = loop.name == "scf.for" and index.arg_number == 0
            parts = [loop.operands[0], loop.operands[2]] if is_counter else []
            known[index] = math.gcd(*(_factor(each, known) for each in parts)) if parts else 1
        elif (name := op.name.removeprefix("arith.")) == "constant":
            known[index] = abs(attributes.get(op, "value"))
        elif name == "muli":
            known[index] = math.prod(_factor(each, known) for each in op.operands)
        elif name in _KEEP_FACTORS or name == "select":
            known[index] = math.gcd(*(_factor(each, known) for each in list(op.operands)[-2:]))
        else:
            known[index] = 1
    return known[index]
