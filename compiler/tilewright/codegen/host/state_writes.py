"""Keeps track of whether a call has left the program's state half-written.

Host code sets a flag before its first write to the state, and clears it after its last. A call that
is interrupted or fails between the two leaves the flag set, and so does a fork from another thread.
Every call is then refused until the state has been reset.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass

from tilewright.codegen.common.context import Context
from tilewright.codegen.host.arguments import require
from tilewright.codegen.host.liveness import holds_memory
from tilewright.mlir import ir, ops
from tilewright.mlir.procedures import when
from tilewright.mlir.records import Pointer
from tilewright_runtime.backends.native.abi import Status
from tilewright_runtime.format.signature import Signature

_REFUSAL = (
    "an earlier call was interrupted or failed after it had written part of the program's state; "
    "call reset() first"
)
# The bit for writing in IREE's `ResourceAccessBitfield`.
_WRITE = 2
_TARGET_OPERAND = {"stream.cmd.copy": 3, "stream.cmd.fill": 0, "stream.resource.store": 0}


@dataclass(frozen=True)
class StateFlag:
    """The word in `Context.globals` that is 1 while the state is half-written."""

    context: Context
    position: int
    writes: Set[ir.Operation] = frozenset()
    """The commands of the running entry point that write to the state in place."""

    def require_whole(self) -> None:
        require(self.context, self._pointer.get().equals(0), Status.FAILED, _REFUSAL)

    def begin_writing(self) -> None:
        """Sets the flag, unless the call has already failed and so skips its remaining commands."""
        with when(self.context.status.equals(0)):
            self._pointer.set(1)

    def end_writing(self) -> None:
        """Clears the flag, unless the call has failed."""
        with when(self.context.status.equals(0)):
            self.clear()

    def clear(self) -> None:
        self._pointer.set(0)

    @property
    def _pointer(self) -> Pointer:
        return Pointer(self.context.globals)[self.position]


def writes_in_place(entry: ir.Operation, signature: Signature) -> set[ir.Operation]:
    """Finds the operations of an entry point that may write to the memory of the state."""
    pending = [ops.body(entry).arguments[len(signature.inputs) + at] for at in signature.in_place]
    seen, writes = set(pending), set()
    while pending:
        for use in pending.pop().uses:
            op, position = use.owner.operation, use.operand_number
            if _may_write(op, position):
                writes.add(op)
            new = set(_aliases(op, position)) - seen
            seen |= new
            pending += new
    return writes


def _may_write(op: ir.Operation, position: int) -> bool:
    if op.name != "stream.cmd.dispatch":
        return op.name == "util.call" or _TARGET_OPERAND.get(op.name) == position
    workload, constants, *_ = op.attributes["operandSegmentSizes"]
    return bool(op.attributes["resource_accesses"][position - workload - constants].value & _WRITE)


def _aliases(op: ir.Operation, position: int) -> Iterator[ir.Value]:
    """Yields the values through which an operation may pass on the memory of one operand."""
    if op.name == "stream.cmd.execute":
        yield ops.body(op).arguments[position]
    elif op.name == "stream.timepoint.await":
        yield op.results[position]
    elif op.successors:
        arguments = [argument for block in op.successors for argument in block.arguments]
        yield arguments[position - (op.name == "cf.cond_br")]
    else:
        yield from filter(holds_memory, op.results)
