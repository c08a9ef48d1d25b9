"""Inside a kernel, what stands for the arguments and results of the dispatch function."""

from tilewright.mlir import arith, hal, ir, memref, ops, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Symbol
from tilewright.mlir.scalars import integer
from tilewright.mlir.writes import as_write
from tilewright.targets.table import CACHE_LINE

_F32_BYTES = 4
# No size is needed to index a buffer of rank 1, but the type has to have one.
_ANY_LENGTH = 1 << 48


class Bindings:
    """Each is loaded at the top of the kernel, when it is first asked for."""

    def __init__(self, function: ir.Operation) -> None:
        body = ops.body(function)
        self._inputs = [each for each in body.arguments if isinstance(each.type, ir.ShapedType)]
        results = ops.terminator(body).operands
        self._written = [each for each in map(written_argument, results) if each]
        self._results = [each for each in results if not written_argument(each)]
        self._scalars: dict[ir.Value, ir.Value] = {}
        self._buffers: dict[tuple[int, ir.Type], ir.Value] = {}
        self._origin = Index(0).value
        self._top = ir.InsertionPoint(Index(0).value.owner)

    @property
    def scalar_positions(self) -> list[int]:
        return [each.arg_number for each in self._scalars]

    def scalar(self, argument: ir.Value) -> ir.Value:
        if argument not in self._scalars:
            first, layout = 2 * len(self._scalars), self._layout()
            with self._top:
                low, high = (
                    hal.interface_constant_load(integer(32), layout, index_attribute(first + half))
                    for half in (0, 1)
                )
                self._scalars[argument] = _from_words(low, high, argument.type)
        return self._scalars[argument]

    def size(self, symbol: Symbol) -> Index:
        return Index(self.scalar(symbol[0]))

    def buffer(self, tensor: ir.Value, element: ir.Type | None = None) -> ir.Value:
        """A memref of rank 1 for an argument or a result, with its own elements unless told."""
        element = element or tensors.element_type(tensor)
        stored = integer(8) if element == integer(1) else element
        key = [*self._inputs, *self._results].index(argument_of(tensor) or tensor), stored
        if key not in self._buffers:
            with self._top:
                # A slice of a larger buffer is aligned to its elements only.
                self._buffers[key] = hal.interface_binding_subspan(
                    ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], stored),
                    self._layout(),
                    index_attribute(key[0]),
                    [Index(_ANY_LENGTH).value],
                    byte_offset=self._origin,
                    alignment=index_attribute(tensors.byte_width(tensors.element_type(tensor))),
                )
        return self._buffers[key]

    def finish(self) -> ir.Attribute:
        """The pipeline layout, now that the number of scalars is known."""
        layout = self._layout()
        for op in ops.operations(self._top.block):
            if op.name.startswith("hal.interface.") and "layout" in op.attributes:
                op.attributes["layout"] = layout
        return layout

    def _layout(self) -> ir.Attribute:
        flags = ["Indirect" if x in self._written else '"ReadOnly|Indirect"' for x in self._inputs]
        flags += ["Indirect"] * len(self._results)
        bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {each}>" for each in flags)
        words = 2 * len(self._scalars)
        return ir.Attribute.parse(
            f"#hal.pipeline.layout<constants = {words}, bindings = [{bindings}], flags = Indirect>"
        )


def argument_of(tensor: ir.Value) -> ir.Value | None:
    """The function's argument that the tensor is, with its sizes attached."""
    tie = ops.producer(tensor, "flow.tensor.tie_shape")
    return tensor if ops.producer(tensor) is None else tie and tie.operands[0]


def written_argument(result: ir.Value) -> ir.Value | None:
    """The argument whose memory a result has, if it is that of a write."""
    write = as_write(ops.producer(result))
    return write and argument_of(write.target)


def allocate_scratch(elements: int) -> tuple[ir.Value, Index]:
    """The worker's own f32 buffer, and the first index in it that starts a cache line."""
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    shape = [elements + CACHE_LINE // _F32_BYTES]
    buffer = memref.alloc(ir.MemRefType.get(shape, ir.F32Type.get(), memory_space=space), [], [])
    # IREE's inline driver takes this memory from malloc, which aligns it to 16 bytes only.
    address = Index(memref.extract_aligned_pointer_as_index(buffer))
    return buffer, (address.ceildiv(CACHE_LINE) * CACHE_LINE - address) // _F32_BYTES


def to_words(scalar: ir.Value) -> list[ir.Value]:
    """A dispatch's constants have 32 bits each, so any scalar travels as two."""
    i64 = integer(64)
    if isinstance(scalar.type, ir.IndexType):
        scalar = arith.index_cast(i64, scalar)
    elif isinstance(scalar.type, ir.FloatType):
        scalar = arith.bitcast(integer(scalar.type.width), scalar)
    if scalar.type != i64:
        scalar = arith.extui(i64, scalar)
    high = arith.shrui(scalar, arith.constant(i64, 32))
    return [arith.trunci(integer(32), half) for half in (scalar, high)]


def _from_words(low: ir.Value, high: ir.Value, of: ir.Type) -> ir.Value:
    i64 = integer(64)
    bits = arith.ori(
        arith.extui(i64, low), arith.shli(arith.extui(i64, high), arith.constant(i64, 32))
    )
    if isinstance(of, ir.IndexType):
        return arith.index_cast(of, bits)
    if of.width < 64:
        bits = arith.trunci(integer(of.width), bits)
    return arith.bitcast(of, bits) if isinstance(of, ir.FloatType) else bits
