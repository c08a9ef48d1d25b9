"""The one function of a program's host code, which initializes it, resets it or calls it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilewright.codegen.common.context import Context, Tensor
from tilewright.codegen.host.arguments import check_arguments, check_buffer_size
from tilewright.codegen.host.device import Device
from tilewright.codegen.host.state_writes import StateFlag, writes_in_place
from tilewright.codegen.host.translation import Program, Translation, View, acquire, stop_if_failed
from tilewright.mlir import ir, ops
from tilewright.mlir.procedures import Procedure, Word, call_at, return_, when, word
from tilewright.mlir.records import WORD, Pointer
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Entry, Step
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.signature import INITIAL_STATE


class Host:
    """Emits the host code of one module.

    `Context.globals` holds the address of each part of the state, the `StateFlag`, the shapes of
    the results, and then IREE's globals.
    """

    def __init__(
        self,
        module: ir.Operation,
        manifest: Manifest,
        device: Device,
        constants: Mapping[ir.Operation, int],
    ) -> None:
        self._module, self._views = module, manifest.by_entry()
        # All entry points have the same state.
        self._signature, self._globals = manifest.signature, ops.walk(module, "util.global")
        ranks = (
            sum(len(x.shape) for x in each.signature.delivered) for each in self._views.values()
        )
        self._flag_at = len(self._signature.state)
        self._shapes_at = self._flag_at + 1
        first = self._shapes_at + max(ranks)
        slots = {ops.symbol_name(op): at for at, op in enumerate(self._globals, first)}
        self._words = first + len(slots)
        self._program = Program(ir.SymbolTable(module), device, slots, constants)

    def define(self) -> Procedure:
        bodies: dict[int, tuple[str, Callable[..., None]]] = {
            Entry.INITIALIZE: ("initialize", self._initialize),
            Entry.RESET: ("reset", self._reset),
        }
        for number, (name, view) in enumerate(self._views.items(), Entry.MAIN):
            bodies[number] = f"entry.{name}", partial(self._call, view)
        entries = {at: Procedure(*each, Context, Tensor, Tensor) for at, each in bodies.items()}
        self._restore = Procedure("restore", self._restore_values, Context)

        def choose(context: Word, entry: Word, inputs: Word, results: Word) -> None:
            for number, each in entries.items():
                each.is_inlinable = False
                with when(entry.equals(number)):
                    return_(each(context, inputs, results))

        return self._program.device.entry_point(Procedure("host", choose, *[word] * 4))

    def _initialize(self, context: Context, *_none: Tensor) -> None:
        context.globals = acquire(context, self._program.device.globals_kind, self._words * WORD)
        stop_if_failed(context)
        words = Pointer(context.globals)
        for at, spec in enumerate(self._signature.state):
            words[at].set(acquire(context, Step.PERSISTENT, spec.byte_length()))
        for op in self._globals:
            if isinstance(value := op.attributes.get("initial_value"), ir.IntegerAttr):
                words[self._program.globals[ops.symbol_name(op)]].set(value.value)
        for initializer in ops.walk(self._module, "util.initializer"):
            translation = Translation(self._program, context, is_initializer=True)
            translation.inline(initializer, [], lambda _: None)
        self._restore(context)

    def _reset(self, context: Context, *_none: Tensor) -> None:
        state, flag = self._state(context), StateFlag(context, self._flag_at)
        flag.begin_writing()
        for at in self._signature.zeroed:
            call_at(context.fill, context, state[at].address, 0, state[at].length)
        self._restore(context)
        flag.end_writing()

    def _restore_values(self, context: Context) -> None:
        """Writes the first values of the parts of the state that do not start as zeros."""

        def finish(values: list[View]) -> None:
            for at, (own, first) in enumerate(zip(self._state(context), values, strict=True)):
                if at not in self._signature.zeroed:
                    call_at(context.copy, context, own.address, first.address, own.length)

        if len(self._signature.zeroed) < len(self._signature.state):
            function = self._program.symbols[INITIAL_STATE].operation
            Translation(self._program, context).inline(function, [], finish)

    def _call(self, manifest: Manifest, context: Context, inputs: Tensor, results: Tensor) -> None:
        shapes, known = check_arguments(context, manifest.signature, inputs, results)
        function, flag = self._program.symbols[manifest.entry].operation, None
        if manifest.signature.state:
            flag = StateFlag(context, self._flag_at, writes_in_place(function, manifest.signature))
            flag.require_whole()
        arguments, aligned = list[View](), Pointer.holding(*[0] * len(shapes))
        for at, (spec, shape) in enumerate(zip(manifest.signature.inputs, shapes, strict=True)):
            length = math.prod(shape, start=word(spec.dtype.numpy.itemsize))
            aligned[at].set(given := inputs[at].data)
            with when((given & manifest.alignments[at] - 1).differs(0) | given.equals(0)):
                aligned[at].set(
                    call_at(context.acquire, context, Step.ARGUMENT, length, aligned, at)
                )
                call_at(context.copy, context, aligned[at].get(), given, length)
            arguments.append(View(aligned[at].get(), shape, length))
        cycles = self._program.device.estimate(manifest.dispatches, known)
        Translation(self._program, context, cycles, state_flag=flag).inline(
            function,
            arguments + self._state(context),
            partial(self._finish, manifest, context, results),
        )

    def _finish(
        self, manifest: Manifest, context: Context, results: Tensor, views: Sequence[View]
    ) -> None:
        """Writes the new state, and fills in the descriptors of the results.

        A result that shares memory is copied first, since the state is about to change.
        """
        addresses, specs = [each.address for each in views], manifest.signature.delivered
        for at, (spec, view) in enumerate(zip(manifest.signature.outputs, views, strict=False)):
            for axis, size in enumerate(view.shape):
                if not isinstance(spec.shape[axis], int):
                    check_buffer_size(context, results, at, spec, axis, size)
        for at in manifest.borrowed:
            addresses[at] = acquire(
                context, Step.RESULT, views[at].length, addresses + [x.address for x in views]
            )
            call_at(context.copy, context, addresses[at], views[at].address, views[at].length)
        if state := self._state(context):
            (flag := StateFlag(context, self._flag_at)).begin_writing()
            for own, new in zip(state, addresses[len(specs) :], strict=True):
                call_at(context.copy, context, own.address, new, own.length)
            flag.end_writing()
        shapes = Pointer(context.globals)[self._shapes_at]
        for at, (spec, view) in enumerate(zip(specs, views, strict=False)):
            result = results[at]
            result.data, result.dtype = addresses[at], DTYPE_CODES[spec.dtype.name]
            result.rank, result.shape = len(view.shape), shapes
            for axis, size in enumerate(view.shape):
                shapes[axis].set(size)
            shapes = shapes[len(view.shape)]

    def _state(self, context: Context) -> list[View]:
        addresses, specs = Pointer(context.globals), self._signature.state
        return [
            View(addresses[at].get(), [*map(word, spec.static_shape)], word(spec.byte_length()))
            for at, spec in enumerate(specs)
        ]
