"""How a kernel meets IREE: its `hal.executable.source`, and the `flow.dispatch` that calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.codegen.common.bindings import Bindings, Word, written_argument
from tilewright.mlir import arith, attributes, flow, func, hal, ir, ops, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, shape_of
from tilewright.mlir.scalars import integer
from tilewright.targets import Cpu

NO_PIPELINE = "pipeline = #iree_codegen.no_pipeline"
"""IREE's code generation passes leave a function with this setting as it is."""


class Kernel(Protocol):
    """The problem that a dispatch function states, and the code that solves it."""

    @property
    def workload(self) -> Sequence[Extent]:
        """The sizes on which the number of workgroups depends."""

    def emit(self, bindings: Bindings) -> None: ...

    def describe(self) -> list[str]:
        """Describes the schedule in words, for the manifest."""


@dataclass(frozen=True)
class Executable:
    name: str
    sources: list[ir.Operation]
    """The `hal.executable.source` that is called, and then one for each fallback CPU."""
    function: ir.Operation
    launcher: "Launcher"
    words: list[Word]

    def call(self, arguments: Sequence[ir.Value], flat: Sequence[ir.Value | None]) -> ir.Operation:
        """Emits the dispatch that replaces a call to the function, or to an equal function.

        A result for which `flat` has a number becomes a tensor of that many bytes.
        """

        def evaluate(extent: Extent) -> Index:
            return extent.evaluate(lambda symbol: Index(arguments[symbol[0].arg_number]))

        buffers = [each for each in arguments if isinstance(each.type, ir.ShapedType)]
        words = [word.of(arguments) for word in self.words]
        types, result_sizes, tied = [], [], []
        for result, length in zip(ops.returned(self.function), flat, strict=True):
            sizes = zip(shape_of(result), tensors.static_shape(result), strict=True)
            types.append(tensors.tensor_type([None], integer(8)) if length else result.type)
            result_sizes += (
                [length] if length else [evaluate(x).value for x, n in sizes if n is None]
            )
            target = written_argument(result)
            tied.append(len(words) + buffers.index(arguments[target.arg_number]) if target else -1)
        workload = list(map(evaluate, self.launcher.kernel.workload))
        self.launcher.check(workload)
        return flow.DispatchOp(
            types,
            workload=[each.value for each in workload],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([self.name, self.name])]),
            arguments=[*words, *buffers],
            argument_dims=[n for x in buffers for n in tensors.dynamic_sizes(tensors.shape(x))],
            result_dims=result_sizes,
            tied_operands=ir.ArrayAttr.get(list(map(index_attribute, tied))),
        ).operation


class Launcher(Protocol):
    """The steps from a kernel to an executable that differ between the CPU and a GPU."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def translation(self) -> str:
        """The function's `translation_info`."""

    def emit(self, function: ir.Operation, code: ir.Operation, words: list[Word]) -> Bindings:
        """Emits the kernel for `function` into `code`, and adds its constants to `words`."""

    def count_workgroups(self, device: ir.Value, workload: Sequence[Index]) -> list[Index]: ...

    def check(self, workload: Sequence[Index]) -> None:
        """Refuses a launch that is beyond the device's limits."""


def define_executable(function: ir.Operation, launchers: Sequence[Launcher]) -> Executable:
    """Defines a source for each launcher. One dispatch serves all, so they share a layout."""
    name, words = ops.symbol_name(function), list[Word]()
    symbols = [source_name(name, position) for position in range(len(launchers))]
    sources = [hal.ExecutableSourceOp(x, sym_visibility="public") for x in symbols]
    attributes.put(sources[0], "sym_visibility", "private")  # nothing calls the others
    filled = [_fill(x, function, y, words) for x, y in zip(sources, launchers, strict=True)]
    for source, launcher, bindings in zip(sources, launchers, filled, strict=True):
        _export(source, name, launcher, bindings.finish())
    return Executable(name, [each.operation for each in sources], function, launchers[0], words)


def source_name(kernel: str, position: int) -> str:
    """Returns the symbol of a kernel's source for the CPU at this position among the targets."""
    return f"{kernel}.fallback{position}" if position else kernel


def _fill(
    source: ir.Operation, function: ir.Operation, launcher: Launcher, words: list[Word]
) -> Bindings:
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        module = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    with ir.InsertionPoint(module.regions[0].blocks.append()):
        code = func.FuncOp(ops.symbol_name(function), ([], []))
    code.attributes["translation_info"] = ir.Attribute.parse(launcher.translation)
    with ir.InsertionPoint(code.add_entry_block()):
        bindings = launcher.emit(function, code.operation, words)
        func.ReturnOp([])
    return bindings


def _export(source: ir.Operation, name: str, launcher: Launcher, layout: ir.Attribute) -> None:
    with ir.InsertionPoint.at_block_begin(ops.body(source)):
        export = hal.ExecutableExportOp(name, layout, sym_visibility="public")
    types = [ir.Type.parse("!hal.device"), *[ir.IndexType.get()] * len(launcher.kernel.workload)]
    with ir.InsertionPoint(block := export.regions[0].blocks.append(*types)):
        device, *sizes = block.arguments
        hal.ReturnOp([x.value for x in launcher.count_workgroups(device, list(map(Index, sizes)))])


class CpuKernel(Kernel, Protocol):
    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]: ...


@dataclass(frozen=True)
class CpuLauncher:
    kernel: CpuKernel
    cpu: Cpu
    translation: str = f"#iree_codegen.translation_info<{NO_PIPELINE}>"

    def emit(self, function: ir.Operation, code: ir.Operation, words: list[Word]) -> Bindings:
        bindings = Bindings(function, words, self.cpu)
        with bindings.float_mode.keeping_subnormals():
            self.kernel.emit(bindings)
        return bindings

    def count_workgroups(self, device: ir.Value, workload: Sequence[Index]) -> list[Index]:
        i32 = integer(32)
        one = ir.IntegerAttr.get(i32, 1)
        query = hal.DeviceQueryOp(
            integer(1), i32, device, "hal.dispatch", "concurrency", default_value=one
        )
        workers = Index(arith.index_castui(ir.IndexType.get(), query.results[1]))
        return self.kernel.count_workgroups(workload, workers)

    def check(self, workload: Sequence[Index]) -> None:
        """Does nothing, since a CPU has no limits on a launch."""
