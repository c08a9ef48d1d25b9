"""The interface behind which host code differs for each kind of device that runs its kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from tilewright.codegen.common.context import Context
from tilewright.codegen.host import formulas, scalars
from tilewright.mlir import ir, ops
from tilewright.mlir.procedures import Procedure, Word, word
from tilewright.mlir.scalars import Scalar, integer
from tilewright_runtime import CompileError
from tilewright_runtime.backends.native.abi import Step
from tilewright_runtime.format.manifest import DispatchInfo


class Launch(NamedTuple):
    """One dispatch, whose constants and bindings are already in the context."""

    kernel: str
    number: int
    """The dispatch's position in the manifest, or -1 for a dispatch that IREE has added."""
    cycles: Word | None
    workload: Sequence[Word]
    constant_count: int
    binding_count: int


class Device(Protocol):
    @property
    def kinds(self) -> Mapping[str, Step]:
        """The kind of block that holds a resource of each lifetime, and the table of `globals`."""

    def estimate(self, dispatches: Sequence[DispatchInfo], known: formulas.Known) -> list[Word]:
        """Emits the cycles of each dispatch, or nothing if launches do not depend on them."""

    def launch(self, context: Context, launch: Launch) -> None: ...

    def wait(self, context: Context) -> None:
        """Finishes the commands so far, so that the host may touch their memory."""

    def map_constant(self, context: Context, address: Word, length: Word) -> Word:
        """Returns the address at which kernels read these bytes of the mapped file."""

    def entry_point(self, host: Procedure) -> Procedure:
        """Returns the function to export, given the one that takes a context."""


def count_workgroups(export: ir.Operation, workers: Word, workload: Sequence[Word]) -> list[Word]:
    """Evaluates the region of a `hal.executable.export`, which gives the grid."""
    body = ops.body(export)
    values: dict[ir.Value, Scalar] = dict(zip(list(body.arguments)[1:], workload, strict=True))
    *work, end = ops.operations(body)
    for op in work:
        if op.name == "hal.device.query":  # our kernels ask only for the number of workers
            results: list[Scalar] | None = [word(1).to(integer(1)), workers.to(integer(32))]
        else:
            results = scalars.compute(op, [values[each] for each in op.operands])
        if results is None:
            raise CompileError(f"the host's code cannot count workgroups with {op.name}")
        values.update(zip(op.results, results, strict=True))
    return [values[each] for each in end.operands]
