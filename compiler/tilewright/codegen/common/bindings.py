"""Maps a dispatch function's arguments and results to its kernel's bindings and constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.common import narrowing
from tilewright.codegen.common.float_mode import FloatMode
from tilewright.mlir import arith, hal, ir, llvm, memref, ops, tags, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Symbol
from tilewright.mlir.procedures import pointer_type
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.checks import joined_axes
from tilewright.patterns.scatters import as_scatter
from tilewright.patterns.views import argument_of
from tilewright.targets.table import CACHE_LINE, Cpu


@dataclass(frozen=True)
class Word:
    """One 32-bit constant of a dispatch. A wider scalar argument travels as two of them."""

    argument: int | None
    """The position of the function's argument that the word comes from, or None for a zero."""
    half: int = 0

    def of(self, arguments: Sequence[ir.Value]) -> ir.Value:
        if self.argument is None:
            return arith.constant(integer(32), 0)
        scalar = arguments[self.argument]
        is_index = isinstance(scalar.type, ir.IndexType)
        bits = Scalar.of_index(Index(scalar)) if is_index else Scalar(scalar).bits
        bits = Scalar(bits.value, is_unsigned=True)
        return (bits >> 32 if self.half else bits).to(integer(32)).value


class Bindings:
    """A kernel's buffers and constants. Each is loaded at its top when first asked for."""

    ANY_LENGTH = 1 << 48
    """The length in every buffer's type. Indexing a buffer of rank 1 does not depend on it."""

    def __init__(self, function: ir.Operation, words: list[Word], cpu: Cpu | None = None) -> None:
        body, self._cpu, self.unit = ops.body(function), cpu, cpu.vectors if cpu else None
        self._is_approximate = any(tags.APPROXIMATES in x.attributes for x in ops.operations(body))
        self._inputs = [each for each in body.arguments if isinstance(each.type, ir.ShapedType)]
        results = ops.terminator(body).operands
        self._written = [each for each in map(written_argument, results) if each]
        self._results = [each for each in results if not written_argument(each)]
        self._scalars: dict[ir.Value, ir.Value] = {}
        self._buffers: dict[tuple[int, ir.Type], ir.Value] = {}
        self._origin = Index(0).value
        self.top = ir.InsertionPoint(Index(0).value.owner)
        self.words = words
        """The dispatch's constants. The kernels for several CPUs add to one list."""

    def scalar(self, argument: ir.Value) -> ir.Value:
        if argument not in self._scalars:
            with self.top:
                halves = range(self.count_words(argument.type))
                words = [self.load_word(Word(argument.arg_number, half)) for half in halves]
                self._scalars[argument] = _from_words(words, argument.type)
        return self._scalars[argument]

    def to_bf16(self, value: ir.Value) -> ir.Value:
        """Rounds f32, by the best means that the kernel's processor has."""
        return narrowing.to_bf16(value, self.unit, may_flush=self._is_approximate)

    @property
    def has_cheap_extremes(self) -> bool:
        """Whether one instruction takes the maximum of floats and keeps a NaN. x86 has none."""
        return self._cpu is None or self._cpu.architecture != "x86_64"

    @cached_property
    def float_mode(self) -> FloatMode:
        assert self._cpu is not None
        with self.top:
            one = arith.constant(integer(64), 1)
            slot = llvm.ptrtoint(one.type, llvm.alloca(pointer_type(), one, one.type))
        return FloatMode(self._cpu.architecture, Pointer(Scalar(slot)))

    def count_words(self, of: ir.Type) -> int:
        return 2 if isinstance(of, ir.IndexType) or of.width == 64 else 1

    def load_word(self, word: Word) -> ir.Value:
        if word not in self.words:
            self.words.append(word)
        ordinal = index_attribute(self.words.index(word))
        return hal.interface_constant_load(integer(32), self._layout(), ordinal)

    def size(self, symbol: Symbol) -> Index:
        return Index(self.scalar(symbol[0]))

    def buffer(self, tensor: ir.Value, element: ir.Type | None = None) -> ir.Value:
        """Returns an argument or a result as a memref of rank 1, perhaps of other elements."""
        element = element or tensors.element_type(tensor)
        number = [*self._inputs, *self._results].index(argument_of(tensor) or tensor)
        # A slice of a larger buffer is aligned to its elements only.
        return self.binding(
            number, stored_type(element), tensors.byte_width(tensors.element_type(tensor))
        )

    def binding(self, number: int, element: ir.Type, alignment: int) -> ir.Value:
        if (number, element) not in self._buffers:
            with self.top:
                self._buffers[number, element] = hal.interface_binding_subspan(
                    ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], element),
                    self._layout(),
                    index_attribute(number),
                    [Index(self.ANY_LENGTH).value],
                    byte_offset=self._origin,
                    alignment=index_attribute(alignment),
                )
        return self._buffers[number, element]

    def finish(self) -> ir.Attribute:
        """Returns the pipeline layout, and patches it into the loads that were emitted so far."""
        layout = self._layout()
        for op in ops.operations(self.top.block):
            if op.name.startswith("hal.interface.") and "layout" in op.attributes:
                op.attributes["layout"] = layout
        return layout

    def _layout(self) -> ir.Attribute:
        flags = ["Indirect" if x in self._written else '"ReadOnly|Indirect"' for x in self._inputs]
        flags += ["Indirect"] * len(self._results)
        bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {each}>" for each in flags)
        words = len(self.words)
        return ir.Attribute.parse(
            f"#hal.pipeline.layout<constants = {words}, bindings = [{bindings}], flags = Indirect>"
        )


def stored_type(element: ir.Type) -> ir.Type:
    """Returns the type that an element has in memory, where a truth value takes a byte."""
    return integer(8) if element == integer(1) else element


def written_argument(result: ir.Value) -> ir.Value | None:
    """Finds the argument whose memory a result shares: a scatter's target, or a check's flag."""
    op = ops.producer(result)
    if scatter := as_scatter(op):
        return argument_of(scatter.target)
    return argument_of(op.operands[1]) if op and joined_axes(op) is not None else None


def allocate_scratch(elements: int, element: ir.Type | None = None) -> tuple[ir.Value, Index]:
    """Allocates scratch, of f32 by default. Also returns the first index on a cache line."""
    element = element or ir.F32Type.get()
    width = tensors.byte_width(element)
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    shape = [elements + CACHE_LINE // width]
    buffer = memref.alloc(ir.MemRefType.get(shape, element, memory_space=space), [], [])
    # This memory comes from malloc, which aligns it to 16 bytes only.
    address = Index(memref.extract_aligned_pointer_as_index(buffer))
    return buffer, (address.ceildiv(CACHE_LINE) * CACHE_LINE - address) // width


def _from_words(words: Sequence[ir.Value], of: ir.Type) -> ir.Value:
    bits, *rest = (Scalar(each, is_unsigned=True) for each in words)
    for high in rest:
        bits = bits.to(integer(64)) | high.to(integer(64)) << 32
    if isinstance(of, ir.IndexType):
        return bits.to_index().value
    return bits.to(integer(of.width)).reinterpret(of).value
