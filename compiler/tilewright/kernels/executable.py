"""How a kernel meets IREE: its `hal.executable.source`, and the `flow.dispatch` that calls it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.kernels import partition
from tilewright.kernels.group import Group
from tilewright.kernels.layouts import Symbol
from tilewright.mlir import arith, flow, func, hal, ir, memref, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.targets.table import CACHE_LINE

# IREE's code generation passes leave a function with this attribute as it is.
_NO_PIPELINE = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_F32_BYTES = 4
# No size is needed to index a buffer of rank 1, but the type has to have one.
_ANY_LENGTH = 1 << 48


@dataclass(frozen=True)
class Bindings:
    """Inside a kernel, what stands for the arguments and results of the dispatch function."""

    tensors: dict[ir.Value, ir.Value]
    scalars: dict[ir.Value, ir.Value]
    sizes: dict[Symbol, Index]
    results: list[ir.Value]


def define_kernel(name: str, group: Group, emit_body: Callable[[Bindings], None]) -> ir.Operation:
    layout = _pipeline_layout(group)
    source = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        _define_workgroup_count(
            hal.ExecutableExportOp(name, layout, sym_visibility="public"), group
        )
        module = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    with ir.InsertionPoint(module.regions[0].blocks.append()):
        function = func.FuncOp(name, ([], []))
    function.attributes["translation_info"] = ir.Attribute.parse(_NO_PIPELINE)
    with ir.InsertionPoint(function.add_entry_block()):
        emit_body(_bind(group, layout))
        func.ReturnOp([])
    return source.operation


def call_kernel(name: str, group: Group, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """`arguments` are those of a call to the group's function."""
    sizes = {(at, axis): tensors.size(arguments[at], axis) for at, axis in group.symbols}
    scalars = [size.value for size in sizes.values()]
    scalars += [arguments[each.arg_number] for each in group.scalar_arguments]
    buffers = [arguments[each.arg_number] for each in group.tensor_arguments]
    result_sizes = tensors.dynamic_sizes([size.evaluate(sizes) for size in group.shape])
    return list(
        flow.DispatchOp(
            [each.type for each in group.results],
            workload=[size.evaluate(sizes).value for size in group.sizes],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            arguments=[*(word for each in scalars for word in _to_words(each)), *buffers],
            argument_dims=[
                n for each in buffers for n in tensors.dynamic_sizes(tensors.shape(each))
            ],
            result_dims=result_sizes * len(group.results),
        ).results
    )


def allocate_scratch(elements: int) -> tuple[ir.Value, Index]:
    """The worker's own f32 buffer, and the first index in it that starts a cache line."""
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    shape = [elements + CACHE_LINE // _F32_BYTES]
    buffer = memref.alloc(ir.MemRefType.get(shape, ir.F32Type.get(), memory_space=space), [], [])
    # IREE's inline driver takes this memory from malloc, which aligns it to 16 bytes only.
    address = Index(memref.extract_aligned_pointer_as_index(buffer))
    return buffer, (address.ceildiv(CACHE_LINE) * CACHE_LINE - address) // _F32_BYTES


def _pipeline_layout(group: Group) -> ir.Attribute:
    words = 2 * (len(group.symbols) + len(group.scalar_arguments))
    flags = ['"ReadOnly|Indirect"'] * len(group.tensor_arguments) + ["Indirect"] * len(
        group.results
    )
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {each}>" for each in flags)
    return ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {words}, bindings = [{bindings}], flags = Indirect>"
    )


def _define_workgroup_count(export: ir.OpView, group: Group) -> None:
    index, i32 = ir.IndexType.get(), _integer(32)
    block = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), index, index, index)
    device, batch, rows, columns = block.arguments
    with ir.InsertionPoint(block):
        one = ir.IntegerAttr.get(i32, 1)
        query = hal.DeviceQueryOp(
            _integer(1), i32, device, "hal.dispatch", "concurrency", default_value=one
        )
        workers = Index(arith.index_castui(index, query.results[1]))
        sizes = Index(batch), Index(rows), Index(columns)
        counts = partition.count_workgroups(group.product.schedule, sizes, workers)
        hal.ReturnOp([count.value for count in counts])


def _bind(group: Group, layout: ir.Attribute) -> Bindings:
    ordinals, slots = itertools.count(), itertools.count()

    def scalar(of: ir.Type) -> ir.Value:
        low, high = (
            hal.interface_constant_load(_integer(32), layout, index_attribute(next(ordinals)))
            for _ in "lh"
        )
        return _from_words(low, high, of)

    def buffer(value: ir.Value) -> ir.Value:
        element = tensors.element_type(value)
        stored = _integer(8) if element == _integer(1) else element
        # A slice of a larger buffer is aligned to its elements only.
        return hal.interface_binding_subspan(
            ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], stored),
            layout,
            index_attribute(next(slots)),
            [Index(_ANY_LENGTH).value],
            byte_offset=Index(0).value,
            alignment=index_attribute(tensors.byte_width(stored)),
        )

    sizes = {symbol: Index(scalar(ir.IndexType.get())) for symbol in group.symbols}
    scalars = {each: scalar(each.type) for each in group.scalar_arguments}
    buffers = {each: buffer(each) for each in group.tensor_arguments}
    return Bindings(buffers, scalars, sizes, [buffer(each) for each in group.results])


def _integer(width: int) -> ir.Type:
    return ir.IntegerType.get_signless(width)


def _to_words(scalar: ir.Value) -> list[ir.Value]:
    """A dispatch's constants have 32 bits each, so any scalar travels as two."""
    i64 = _integer(64)
    if isinstance(scalar.type, ir.IndexType):
        scalar = arith.index_cast(i64, scalar)
    elif isinstance(scalar.type, ir.FloatType):
        scalar = arith.bitcast(_integer(scalar.type.width), scalar)
    if scalar.type != i64:
        scalar = arith.extui(i64, scalar)
    high = arith.shrui(scalar, arith.constant(i64, 32))
    return [arith.trunci(_integer(32), half) for half in (scalar, high)]


def _from_words(low: ir.Value, high: ir.Value, of: ir.Type) -> ir.Value:
    i64 = _integer(64)
    bits = arith.ori(
        arith.extui(i64, low), arith.shli(arith.extui(i64, high), arith.constant(i64, 32))
    )
    if isinstance(of, ir.IndexType):
        return arith.index_cast(of, bits)
    if of.width < 64:
        bits = arith.trunci(_integer(of.width), bits)
    return arith.bitcast(of, bits) if isinstance(of, ir.FloatType) else bits
