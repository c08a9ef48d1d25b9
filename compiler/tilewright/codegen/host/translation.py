"""Translates a function of IREE's `stream` dialect, in which buffers are laid out, to native code.

    %buffer, %ready = stream.resource.alloca : !stream.resource<transient>{%size}
    stream.cmd.execute await(%ready) => with(%buffer as %b) {
      stream.cmd.dispatch @kernel[%rows](%constant) { wo %b[%offset for %length] }
    }

becomes

    buffer = acquire(context, TRANSIENT, size, the addresses that are still in use)
    context.constants[0], context.bindings[0] = constant, buffer + offset
    launch.kernel(context, rows)

Commands run in order, so a timepoint means nothing and a resource is an address. The host waits for
the device only where it reads or writes memory itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.analysis.costs.memory_plan import dispatch_number
from tilewright.codegen.common.context import Context
from tilewright.codegen.host import liveness, scalars
from tilewright.codegen.host.arguments import require
from tilewright.codegen.host.device import Device, Launch
from tilewright.codegen.host.state_writes import StateFlag
from tilewright.mlir import attributes, ir, llvm, ops, procedures, tags
from tilewright.mlir.procedures import Variable, Word, WordLike, call_at, return_, when, word
from tilewright.mlir.records import Pointer
from tilewright.mlir.scalars import Scalar, integer
from tilewright_runtime import CompileError
from tilewright_runtime.backends.native.abi import Status, Step

_LASTING = ("constant", "variable")
# What these do is for a queue, another device, or a caller whose arguments nobody has checked.
_IDLE = (
    *("stream.timepoint.immediate", "stream.timepoint.join", "stream.yield"),
    *("stream.cmd.flush", "stream.cmd.invalidate", "stream.cmd.discard"),
    *("hal.element_type", "hal.encoding_type", "hal.buffer_view.assert"),
)


@dataclass(frozen=True)
class View:
    """A tensor at the boundary of a function."""

    address: Word
    shape: Sequence[Word]
    length: Word
    """The length in bytes."""


@dataclass(frozen=True)
class Program:
    """The facts that the translations of one module's functions share."""

    symbols: ir.SymbolTable
    device: Device
    globals: Mapping[str, int]
    """The position in `Context.globals` of each of IREE's globals."""
    constants: Mapping[ir.Operation, int]
    """The position in `Context.weights` of each `util.buffer.constant`."""


def acquire(context: Context, kind: Step, size: WordLike, live: Sequence[Word] = ()) -> Word:
    return call_at(context.acquire, context, kind, size, Pointer.holding(*live), len(live))


def stop_if_failed(context: Context) -> None:
    """Returns if the call has failed.

    This precedes each read of memory, which may then be absent.
    """
    with when(context.status):
        return_()


@dataclass
class Translation:
    program: Program
    context: Context
    cycles: Sequence[Word] = ()
    """The estimated cycles of each dispatch in the manifest, if the device needs them."""
    outer: Sequence[Word] = ()
    """The addresses that the function's caller will still use."""
    state_flag: StateFlag | None = None
    """The flag for half-written state, in an entry point of a program that has state."""
    is_initializer: bool = False
    _values: dict[ir.Value, Any] = field(default_factory=dict)
    _live: dict[ir.Operation, list[ir.Value]] = field(default_factory=dict)

    def inline(
        self, function: ir.Operation, arguments: Sequence[Any], finish: Callable[[list[Any]], None]
    ) -> None:
        """Emits a function's body here. `finish` is called with its results wherever it returns."""
        self._live, blocks = liveness.live_after(function), liveness.in_order(function)
        self._values.update(zip(blocks[0].arguments, arguments, strict=True))
        native = {block: procedures.new_block() for block in blocks}
        carried = {
            argument: Variable(of=scalars.native_type(argument.type))
            for block in blocks[1:]
            for argument in block.arguments
        }

        def go_to(block: ir.Block, operands: Sequence[ir.Value]) -> None:
            for argument, value in zip(block.arguments, self._read(operands), strict=True):
                carried[argument].set(value)
            procedures.jump(native[block])

        after = procedures.new_block()
        procedures.jump(native[blocks[0]])
        for block in blocks:
            procedures.enter(native[block])
            self._values.update((x, carried[x].get()) for x in block.arguments if x in carried)
            *work, end = ops.operations(block)
            self._translate(work)
            if end.name == "util.return":
                finish(self._read(end.operands))
                procedures.jump(after)
            elif end.name == "cf.br":
                go_to(end.successors[0], end.operands)
            elif end.name != "cf.cond_br":
                raise _unknown(end)
            elif len(liveness.successors(block)) == 1:
                go_to(end.successors[0], end.opview.trueDestOperands)
            else:
                with when(self._values[end.operands[0]]):
                    go_to(end.successors[0], end.opview.trueDestOperands)
                go_to(end.successors[1], end.opview.falseDestOperands)
        procedures.enter(after)

    def _read(self, values: Sequence[ir.Value]) -> list[Any]:
        return [self._values[each] for each in values]

    def _translate(self, statements: Sequence[ir.Operation]) -> None:
        """Emits each operation.

        Results that its handler omits are timepoints or unread, and become 0.
        """
        for op in statements:
            operands = self._read(op.operands)
            if self.state_flag and op in self.state_flag.writes:
                self.state_flag.begin_writing()
            if op.name in _IDLE:
                results: list[Any] = []
            elif handler := getattr(self, "_" + op.name.replace(".", "_"), None):
                results = handler(op, *operands) or []
            elif (computed := scalars.compute(op, operands)) is not None:
                results = computed
            else:
                raise _unknown(op)
            results += [word(0) for _ in op.results[len(results) :]]
            self._values.update(zip(op.results, results, strict=True))

    def _in_use(self, op: ir.Operation) -> list[Word]:
        own = (x.address if isinstance(x, View) else x for x in self._read(self._live[op]))
        return [*self.outer, *own]

    def _global(self, op: ir.Operation) -> Pointer:
        return Pointer(self.context.globals)[self.program.globals[attributes.get(op, "global")]]

    def _hal_buffer_view_dim(self, op: ir.Operation, view: View) -> list[Word]:
        return [view.shape[attributes.get(op, "index")]]

    def _hal_buffer_view_buffer(self, _op: ir.Operation, view: View) -> list[View]:
        return [view]

    def _stream_tensor_import(self, _op: ir.Operation, view: View, *_sizes: Word) -> list[Word]:
        return [view.address]

    def _stream_tensor_export(self, op: ir.Operation, address: Word, *sizes: Word) -> list[View]:
        encoding, dynamic = op.attributes["source_encoding"].value, iter(sizes)
        shape = [next(dynamic) if encoding.is_dynamic_size(x) else word(x) for x in encoding.shape]
        return [View(address, shape, sizes[-1])]

    def _stream_resource_alloca(self, op: ir.Operation, size: Word, *_after: Word) -> list[Word]:
        """Acquires a block. Only an initializer's can outlive the call, whatever their lifetime.

        IREE gives all the values of a loop or a branch one lifetime, so a counter that starts from
        a constant is `constant` in every round.
        """
        lifetime = str(op.results[0].type).partition("<")[2][:-1]
        kinds = {"external": Step.RESULT, "staging": self.program.device.staging_kind}
        if self.is_initializer:
            kinds |= dict.fromkeys(_LASTING, Step.PERSISTENT)
        return [acquire(self.context, kinds.get(lifetime, Step.TRANSIENT), size, self._in_use(op))]

    _stream_resource_alloc = _stream_resource_alloca

    def _stream_resource_dealloca(self, _op: object, address: Word, size: Word, *_: Word) -> None:
        call_at(self.context.release, self.context, address, size)

    def _stream_resource_subview(
        self, _op: object, address: Word, _size: Word, offset: Word, _length: Word
    ) -> list[Word]:
        return [address + offset]

    def _stream_resource_load(
        self, op: ir.Operation, address: Word, _size: Word, offset: Word
    ) -> list[Scalar]:
        self.program.device.wait(self.context)
        stop_if_failed(self.context)
        return [Pointer(address + offset).get_as(scalars.native_type(op.result.type))]

    def _stream_resource_store(
        self, _op: object, address: Word, _size: Word, offset: Word, value: Scalar
    ) -> None:
        self.program.device.wait(self.context)
        stop_if_failed(self.context)
        llvm.store(value.value, procedures.pointer(address + offset))

    def _stream_resource_try_map(
        self, _op: object, start: Word, offset: Word, length: Word
    ) -> list[Word]:
        return [word(1), self.program.device.map_constant(self.context, start + offset, length)]

    def _stream_timepoint_await(self, op: ir.Operation, *operands: Word) -> list[Word]:
        return list(operands[: len(op.results)])

    def _stream_cmd_execute(self, op: ir.Operation, *operands: Word) -> None:
        self._values.update(zip(ops.body(op).arguments, operands, strict=False))
        self._translate(ops.operations(ops.body(op)))

    _stream_cmd_concurrent = _stream_cmd_serial = _stream_cmd_execute

    def _stream_cmd_copy(self, _op: object, *operands: Word) -> None:
        source, _, source_offset, target, _, target_offset, length = operands
        addresses = target + target_offset, source + source_offset
        call_at(self.context.copy, self.context, *addresses, length)

    def _stream_cmd_fill(self, _op: object, *operands: Word) -> None:
        target, _, offset, length, value = operands
        bits = Scalar(value.bits.value, is_unsigned=True).to(integer(64))
        repeats = sum(1 << at for at in range(0, 64, max(8, value.type.width)))
        call_at(self.context.fill, self.context, target + offset, bits * repeats, length)

    def _stream_cmd_dispatch(self, op: ir.Operation, *operands: Word) -> None:
        remaining, context = iter(operands), self.context
        workload, constants, buffers, _, offsets, _ = (
            [next(remaining) for _ in range(length)]
            for length in op.attributes["operandSegmentSizes"]
        )
        for at, constant in enumerate(constants):
            context.constants[at].set(constant)
        for at, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
            context.bindings[at].set(buffer + offset)
        number, name = dispatch_number(op), op.attributes["entry_points"][0].value[-1]
        cycles = self.cycles[number] if number is not None and self.cycles else None
        number = -1 if number is None else number
        launch = Launch(name, number, cycles, workload, len(constants), len(buffers))
        self.program.device.launch(context, launch)

    def _util_buffer_constant(self, op: ir.Operation) -> list[Word]:
        return [Pointer(self.context.weights)[self.program.constants[op]].get()]

    def _util_global_load(self, op: ir.Operation) -> list[Scalar]:
        return [self._global(op).get_as(scalars.native_type(op.result.type))]

    def _util_global_store(self, op: ir.Operation, value: Scalar) -> None:
        if liveness.holds_memory(op.operands[0]) and not self.is_initializer:
            raise CompileError(
                f"the program stores a tensor in the global {attributes.get(op, 'global')} during "
                "a call; make it an argument and a result instead"
            )
        llvm.store(value.value, procedures.pointer(self._global(op).address))

    def _util_call(self, op: ir.Operation, *arguments: Word) -> list[Scalar]:
        results = [Variable(of=scalars.native_type(each.type)) for each in op.results]

        def finish(values: list[Any]) -> None:
            for variable, value in zip(results, values, strict=True):
                variable.set(value)

        inner = replace(self, outer=self._in_use(op), _values={})
        inner.inline(
            self.program.symbols[attributes.get(op, "callee")].operation, arguments, finish
        )
        return [each.get() for each in results]

    def _cf_assert(self, op: ir.Operation, holds: Scalar) -> None:
        if self.state_flag and tags.GATES_WRITES in op.attributes:
            with when(~holds):
                self.state_flag.clear()
        require(self.context, holds, Status.FAILED, attributes.get(op, "msg"))


def _unknown(op: ir.Operation) -> CompileError:
    return CompileError(f"the host's side of the program has {op.name}, which has no native code")
