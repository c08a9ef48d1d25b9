"""The tensors that a program takes and returns, and the check of a call against them."""

import ast
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import takewhile
from typing import Any, cast

import msgspec

from tilewright_runtime.dtypes import DTYPES, DType, find_dtype
from tilewright_runtime.errors import ArgumentError, UsageError
from tilewright_runtime.format import sizes, trees
from tilewright_runtime.format.checks import IN_PYTHON, NUMBER, Checker

Size = int | str | None
"""A fixed size, a formula over named dimensions, or None for any size."""

MALFORMED = (msgspec.ValidationError, ValueError, KeyError, TypeError, RecursionError)

ENTRY = "main"
"""The entry point of a program that was compiled from one model."""
INITIAL_STATE = "initial_state"
"""The function that returns the first values of a program's state."""
GENERATOR = "(random generator)"
"""The part of the state from which a program draws random numbers: a seed and a count of calls."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor at the program's boundary."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]

    def __str__(self) -> str:
        return describe_tensor(self.dtype, self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape of a tensor whose sizes are all fixed, as those of the state are."""
        return cast(tuple[int, ...], self.shape)

    @property
    def element_count(self) -> str:
        """The formula for the number of elements. It has no value if a size is nameless."""
        return "*".join(f"({size})" for size in (1, *self.shape))

    def byte_length(self, shape: Sequence[int] | None = None) -> int:
        """Returns the tensor's bytes for this shape. The default is `static_shape`."""
        return math.prod(self.static_shape if shape is None else shape) * self.dtype.numpy.itemsize


@dataclass(frozen=True)
class Signature:
    """The tensors of the entry point, and how Python callers nest them (see `trees`)."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    positional: tuple[trees.Tree, ...]
    result: trees.Tree
    keywords: Mapping[str, trees.Tree] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    """The inclusive bounds of those named dimensions that have any."""
    guards: tuple[str, ...] = ()
    """Formulas that must hold."""
    element_counts: tuple[str, ...] = ()
    """Formulas for the sizes of the tensors inside the program."""
    state: tuple[TensorSpec, ...] = ()
    """The buffers that the model changes. The entry point takes them after the inputs."""
    updates: tuple[int, ...] = ()
    """The positions of the operands whose new values the entry point returns after its outputs."""
    repeats: tuple[tuple[int, int], ...] = ()
    """Pairs of an output and the earlier object that it is, by position among inputs and outputs.
    """
    zeroed: tuple[int, ...] = ()
    """The parts of the state that start as zeros."""
    in_place: tuple[int, ...] = ()
    """The parts of the state that the entry point writes to, once all its checks have passed."""
    parameters: tuple[str, ...] = ()
    """The names of the model's parameters that have a position, whether or not they were given."""

    def __str__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.inputs)
        return f"({inputs}) -> ({', '.join(map(str, self.outputs))})"

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def output_names(self) -> list[str]:
        """The outputs' keys or fields in the result, such as `logits`, or `result0` and so on."""
        keys = list(trees.leaf_names(self.result))
        names = [key or spec.name for key, spec in zip(keys, self.outputs, strict=True)]
        return names if len(set(names)) == len(names) else [spec.name for spec in self.outputs]

    @property
    def generator(self) -> int | None:
        """The position of the random generator in the state, if there is one."""
        return next((at for at, x in enumerate(self.state) if x.name == GENERATOR), None)

    @cached_property
    def results(self) -> list[TensorSpec]:
        """Everything that the entry point returns: `delivered`, and then the new state."""
        operands = [*self.inputs, *self.state]
        return [*self.outputs, *(operands[at] for at in self.updates)]

    @cached_property
    def changed(self) -> list[int]:
        """The positions of the arguments that a call writes to."""
        return [at for at in self.updates if at < len(self.inputs)]

    @property
    def delivered(self) -> list[TensorSpec]:
        """The results that reach the caller: the outputs, and the new values of `changed`."""
        return [*self.outputs, *(self.inputs[at] for at in self.changed)]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the tensors among a Python call's arguments, in the entry point's order."""
        if len(args) != len(self.positional):
            args, kwargs = self._as_compiled(args, kwargs)
        if kwargs.keys() != self.keywords.keys():
            raise ArgumentError(
                f"expected the keyword arguments {list(self.keywords)}, got {list(kwargs)}; "
                "pass the arguments that were passed at compile time"
            )
        return [
            *trees.flatten({"tuple": self.positional}, args, "args"),
            *trees.flatten({"dict": self.keywords.items()}, kwargs, "kwargs"),
        ]

    def _as_compiled(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Moves arguments between their positions and their keywords."""
        count, named = len(self.positional), dict(kwargs)
        if len(args) < count:
            args = [
                *args,
                *map(named.pop, takewhile(named.__contains__, self.parameters[len(args) : count])),
            ]
        surplus = dict(zip(self.parameters[count:], args[count:], strict=False))
        if twice := [name for name in self.parameters[: len(args)] if name in named]:
            raise ArgumentError(f"the argument {twice[0]} is given by position and by keyword")
        if not self.keywords or len(args) != count + len(surplus):
            self._check_count(count, len(args))
        return args[:count], surplus | named

    def check(self, tensors: Sequence[Any]) -> dict[str, int]:
        """Returns the named dimensions' sizes, or raises ArgumentError unless the tensors fit."""
        self._check_count(len(self.inputs), len(tensors))
        for position, tensor in enumerate(tensors):
            _check_fixed_parts(self.inputs[position], tensor, self.describe_argument(position))
        return self.check_sizes(IN_PYTHON, [each.shape for each in tensors])

    def describe_argument(self, position: int) -> str:
        return f"argument {position} ({self.inputs[position].name})"

    def check_sizes(self, checker: Checker, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """Solves for the named dimensions, checks every rule about them, and returns them.

        The shapes must have the right ranks, and hold the checker's kind of number.
        """
        interpreter, known, origins = checker.interpreter, dict[str, Any](), dict[str, str]()
        uses = [
            (formula, shape[axis], f"dimension {axis} of {self.describe_argument(position)}")
            for position, (spec, shape) in enumerate(zip(self.inputs, shapes, strict=True))
            for axis, formula in enumerate(spec.shape)
            if isinstance(formula, str)
        ]
        # Plain names go first, since a formula may use a name that only a later argument gives.
        for formula, size, where in sorted(uses, key=lambda use: not use[0].isidentifier()):
            known |= interpreter.solve(formula, size, known)
            origin = origins.setdefault(formula, where)
            if (wanted := interpreter.evaluate(formula, known)) is not None:
                rule = f"equal {origin}" if origin != where else f"be {formula}"
                text = f"{where} is {NUMBER}, but must {rule}, which is {NUMBER}"
                checker.require(interpreter.operations[ast.Eq](wanted, size), text, size, wanted)
        for name, value in known.items():
            low, high = self.ranges.get(name, (0, None))
            bounds = f"at least {low}" if high is None else f"between {low} and {high}"
            holds = value >= low if high is None else (value >= low) & (value <= high)
            text = f"{origins.get(name, name)} is {NUMBER}, but must be {bounds}"
            checker.require(holds, text, value)
        for guard in self.guards:
            names = sorted(sizes.names_in(guard) & known.keys())[: checker.most_values]
            facts = " and ".join(f"{x} ({origins.get(x, 'derived')}) is {NUMBER}" for x in names)
            value = interpreter.evaluate(guard, known)
            holds = abs(interpreter.number(0) if value is None else value) > 0
            text = f"the program needs {guard}, but {facts}"
            checker.require(holds, text, *(known[name] for name in names))
        return known

    def _check_count(self, wanted: int, got: int) -> None:
        if wanted != got:
            noun = "argument" if wanted == 1 else "arguments"
            raise ArgumentError(f"expected {wanted} {noun}, got {got}; the signature is {self}")

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Signature":
        """Converts parsed JSON, or raises one of `MALFORMED`."""
        lists = {
            name: [{**spec, "dtype": DTYPES[spec["dtype"]]} for spec in data[name]]
            for name in ("inputs", "outputs", "state")
        }
        signature = msgspec.convert({**data, **lists}, Signature)
        signature._validate()
        return signature

    def _validate(self) -> None:
        arguments = {"tuple": [*self.positional, *self.keywords.values()]}
        counts = [len(trees.leaves(each)) for each in (arguments, self.result)]
        if counts != [len(self.inputs), len(self.outputs)]:
            raise ValueError("the nesting does not hold each tensor once")
        shapes = [size for spec in (*self.inputs, *self.outputs) for size in spec.shape]
        for formula in (*self.guards, *self.element_counts, *map(str, shapes)):
            sizes.names_in(formula)
        if not all(isinstance(size, int) and size >= 0 for x in self.state for size in x.shape):
            raise ValueError("the state has a size that is not fixed")
        require_positions("updates", self.updates, len(self.inputs) + len(self.state))
        require_positions("state", [*self.zeroed, *self.in_place], len(self.state))
        for output, source in self.repeats:
            require_positions("repeats", [output], len(self.outputs))
            require_positions("repeats", [source], len(self.inputs) + output)


def as_json(record: Any) -> Any:
    """Converts a dataclass for `json.dumps`, as its `default`. A dtype is stored as its name."""
    if isinstance(record, DType):
        return record.name
    return {each.name: getattr(record, each.name) for each in fields(record)}


def default_entry(entries: Sequence[str]) -> str | None:
    """Returns the entry point that a caller need not name: the only one, or else `main`."""
    return entries[0] if len(entries) == 1 else ENTRY if ENTRY in entries else None


def choose_entry(name: str | None, entries: Sequence[str]) -> str:
    """Resolves the option `--entry` to an entry point, or raises UsageError."""
    if (chosen := default_entry(entries) if name is None else name) is None:
        raise UsageError(f"choose one of the entry points {', '.join(entries)} with --entry")
    require_entry(chosen, entries)
    return chosen


def require_entry(name: object, entries: Sequence[str]) -> None:
    if name not in entries:
        raise UsageError(f"the program has no entry point {name!r}; it has {', '.join(entries)}")


def require_positions(name: str, positions: Iterable[int], count: int) -> None:
    if outside := [each for each in positions if not 0 <= each < count]:
        raise ValueError(f"{name} has the position {outside[0]} among {count}")


def describe_tensor(dtype: object, shape: Sequence[Size]) -> str:
    """Spells a tensor type as `f32[batch,?,3200]`."""
    return f"{dtype}[{','.join('?' if size is None else str(size) for size in shape)}]"


def _check_fixed_parts(spec: TensorSpec, tensor: Any, where: str) -> None:
    if getattr(tensor, "is_nested", False):
        raise ArgumentError(f"{where} is a nested tensor; pad it")
    if not hasattr(tensor, "shape") or not hasattr(tensor, "dtype"):
        raise ArgumentError(
            f"{where} must be a numpy array or a torch tensor, got {type(tensor).__name__}"
        )
    dtype, shape = find_dtype(tensor.dtype), tensor.shape
    detail = f"expected {spec}, got {describe_tensor(dtype or tensor.dtype, shape)}"
    if dtype != spec.dtype:
        got = dtype.numpy if dtype else tensor.dtype
        raise ArgumentError(
            f"{where} has the wrong dtype: {detail}; convert it from {got} to {spec.dtype.numpy}"
        )
    if len(shape) != len(spec.shape):
        raise ArgumentError(f"{where} has rank {len(shape)}, not {len(spec.shape)}: {detail}")
    for axis, (wanted, size) in enumerate(zip(spec.shape, shape, strict=True)):
        if isinstance(wanted, int) and wanted != size:
            raise ArgumentError(f"{where} has the wrong shape in dimension {axis}: {detail}")
