"""How a kernel meets IREE: its `hal.executable.source`, and the `flow.dispatch` that calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.kernels.bindings import Bindings, to_words, written_argument
from tilewright.mlir import arith, flow, func, hal, ir, ops, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, shape_of
from tilewright.mlir.scalars import integer

# IREE's code generation passes leave a function with this attribute as it is.
_NO_PIPELINE = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"


class Kernel(Protocol):
    """The problem that a dispatch function states, and the code that solves it."""

    @property
    def workload(self) -> Sequence[Extent]:
        """The sizes on which the number of jobs depends."""

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]: ...

    def emit(self, bindings: Bindings) -> None: ...

    def describe(self) -> list[str]:
        """The schedule, in words."""


@dataclass(frozen=True)
class Executable:
    name: str
    op: ir.Operation
    function: ir.Operation
    workload: Sequence[Extent]
    scalars: list[int]
    """The positions of the function's scalar arguments that the kernel reads."""

    def call(
        self, arguments: Sequence[ir.Value], flat: Sequence[ir.Value | None]
    ) -> list[ir.Value]:
        """`arguments` are those of a call to the function, or to an equal one.

        A result for which `flat` has a number becomes a tensor of that many bytes.
        """

        def evaluate(extent: Extent) -> ir.Value:
            return extent.evaluate(lambda symbol: Index(arguments[symbol[0].arg_number])).value

        buffers = [each for each in arguments if isinstance(each.type, ir.ShapedType)]
        words = [word for at in self.scalars for word in to_words(arguments[at])]
        types, result_sizes, tied = [], [], []
        for result, length in zip(
            ops.terminator(ops.body(self.function)).operands, flat, strict=True
        ):
            sizes = zip(shape_of(result), tensors.static_shape(result), strict=True)
            types.append(tensors.tensor_type([None], integer(8)) if length else result.type)
            result_sizes += [length] if length else [evaluate(x) for x, n in sizes if n is None]
            target = written_argument(result)
            tied.append(len(words) + buffers.index(arguments[target.arg_number]) if target else -1)
        return list(
            flow.DispatchOp(
                types,
                workload=list(map(evaluate, self.workload)),
                entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([self.name, self.name])]),
                arguments=[*words, *buffers],
                argument_dims=[n for x in buffers for n in tensors.dynamic_sizes(tensors.shape(x))],
                result_dims=result_sizes,
                tied_operands=ir.ArrayAttr.get(list(map(index_attribute, tied))),
            ).results
        )


def define_executable(function: ir.Operation, kernel: Kernel) -> Executable:
    name = ops.symbol_name(function)
    source = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        module = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    with ir.InsertionPoint(module.regions[0].blocks.append()):
        code = func.FuncOp(name, ([], []))
    code.attributes["translation_info"] = ir.Attribute.parse(_NO_PIPELINE)
    with ir.InsertionPoint(code.add_entry_block()):
        bindings = Bindings(function)
        kernel.emit(bindings)
        func.ReturnOp([])
    with ir.InsertionPoint(module):
        export = hal.ExecutableExportOp(name, bindings.finish(), sym_visibility="public")
    _define_workgroup_count(export, kernel)
    return Executable(name, source.operation, function, kernel.workload, bindings.scalar_positions)


def _define_workgroup_count(export: ir.OpView, kernel: Kernel) -> None:
    index, i32 = ir.IndexType.get(), integer(32)
    types = [ir.Type.parse("!hal.device"), *[index] * len(kernel.workload)]
    block = export.regions[0].blocks.append(*types)
    device, *workload = block.arguments
    with ir.InsertionPoint(block):
        one = ir.IntegerAttr.get(i32, 1)
        query = hal.DeviceQueryOp(
            integer(1), i32, device, "hal.dispatch", "concurrency", default_value=one
        )
        workers = Index(arith.index_castui(index, query.results[1]))
        counts = kernel.count_workgroups(list(map(Index, workload)), workers)
        hal.ReturnOp([count.value for count in counts])
