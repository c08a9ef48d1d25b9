"""The base class behind which host code differs for each kind of device that runs its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from tilewright.codegen.common.context import Context
from tilewright.codegen.host import formulas, scalars
from tilewright.mlir import ir, ops
from tilewright.mlir.procedures import Procedure, Word, WordLike, word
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


@dataclass
class Device(ABC):
    """The defaults suit a device that shares the host's memory and runs each command at once."""

    exports: Mapping[str, ir.Operation]
    """Each kernel's `hal.executable.export`, whose region counts its workgroups."""
    _launchers: dict[str, Procedure] = field(default_factory=dict, init=False)
    staging_kind: ClassVar[Step] = Step.TRANSIENT
    """The kind of block that holds a resource of the lifetime `staging`."""
    globals_kind: ClassVar[Step] = Step.PERSISTENT
    """The kind of block that holds the table `Context.globals`."""

    def estimate(self, dispatches: Sequence[DispatchInfo], known: formulas.Known) -> list[Word]:
        """Emits the cycles of each dispatch, or nothing if launches do not depend on them."""
        return []

    def launch(self, context: Context, launch: Launch, *extra: WordLike) -> None:
        """Calls the kernel's launcher, which takes the extra operands before the workload."""
        operands = launch.number, *extra, *launch.workload
        if launch.kernel not in self._launchers:
            name, body = f"launch.{launch.kernel}", self._launcher_body(launch)
            self._launchers[launch.kernel] = Procedure(name, body, Context, *[word] * len(operands))
            self._launchers[launch.kernel].is_inlinable = False
        self._launchers[launch.kernel](context, *operands)

    def wait(self, context: Context) -> None:  # noqa: B027
        """Finishes the commands so far, so that the host may touch their memory."""

    def map_constant(self, context: Context, address: Word, length: Word) -> Word:
        """Returns the address at which kernels read these bytes of the mapped file."""
        return address

    def entry_point(self, host: Procedure) -> Procedure:
        """Returns the function to export, given the one that takes a context."""
        return host

    @abstractmethod
    def _launcher_body(self, launch: Launch) -> Callable[..., None]:
        """Returns the body of the procedure that all the launches of this kernel share."""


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
