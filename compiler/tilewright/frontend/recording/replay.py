"""Decomposes an operator once for each set of argument types, and replays that for later calls.

The layers of a model call the same few operators on the same shapes, and a decomposition costs far
more than the operations that it leaves, above all where it must compare symbolic sizes.

The first call is recorded as usual. If it left nothing but operations, the second call records a
template from placeholders, which therefore cannot depend on where the arguments come from.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten

from tilewright.frontend.recording.symbols import expression_of
from tilewright.frontend.recording.traced import CURRENT, Traced, is_unsigned
from tilewright.mlir import ir, ops, torch_types

Decomposition = Callable[..., Any]

_PLAIN = (float, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Step(NamedTuple):
    name: str
    types: list[ir.Type]
    operands: list[int | ir.Value]
    """The operands: the number of an argument or earlier result, or a size's SSA value."""
    attributes: dict[str, ir.Attribute]


@dataclass(frozen=True)
class _Template:
    steps: list[_Step]
    result: int
    shape: torch.Size
    dtype: torch.dtype

    def replay(self, arguments: Sequence[Traced]) -> Traced:
        values = list(map(_wrapped, arguments))
        for name, types, operands, attributes in self.steps:
            given = [values[x] if isinstance(x, int) else x for x in operands]
            values += ir.Operation.create(name, types, given, attributes).results
        return Traced(values[self.result], self.shape, self.dtype)


class Replayer:
    def __init__(self) -> None:
        self._is_pure: dict[Hashable, bool] = {}
        self._templates: dict[Hashable, _Template | None] = {}

    def call(self, func: Any, decompose: Decomposition, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns `decompose(*args, **kwargs)`, replayed if possible. `func` must not mutate."""
        leaves, nesting = tree_flatten((args, kwargs))
        tensors = list({x.value: x for x in leaves if isinstance(x, Traced)}.values())
        described = [_described(each, tensors) for each in leaves]
        if None in described:
            return decompose(*args, **kwargs)
        key = func, nesting, CURRENT.get().reads_channels_last, *described
        if key not in self._is_pure:
            effects, results = CURRENT.get().effects(), decompose(*args, **kwargs)
            self._is_pure[key] = _is_plain(results) and effects == CURRENT.get().effects()
            return results

        def on(placeholders: dict[ir.Value, ir.Value]) -> Any:
            own_args, own_kwargs = nesting.unflatten(
                Traced(placeholders[x.value], x.shape, x.dtype) if isinstance(x, Traced) else x
                for x in leaves
            )
            return decompose(*own_args, **own_kwargs)

        if key not in self._templates:
            self._templates[key] = _record(on, tensors) if self._is_pure[key] else None
        template = self._templates[key]
        return template.replay(tensors) if template else decompose(*args, **kwargs)


def _described(leaf: Any, tensors: Sequence[Traced]) -> Hashable | None:
    """Returns a key for all that a decomposition can see of an argument. None forbids replay."""
    if isinstance(leaf, Traced):
        if leaf.is_complex():
            return None
        position = [each.value for each in tensors].index(leaf.value)
        shape = tuple(x if isinstance(x, int) else expression_of(x) for x in leaf.shape)
        return position, leaf.value.type, leaf.dtype, shape, leaf.is_constant
    if isinstance(leaf, torch.SymInt):
        return torch.SymInt, expression_of(leaf)
    # Unlike the values, their reprs tell 1 from True and 1.0, and -0.0 from 0.0.
    return repr(leaf) if isinstance(leaf, _PLAIN) else None


def _is_plain(result: Any) -> bool:
    return isinstance(result, Traced) and not result.is_complex() and not result.is_constant


def _wrapped(x: Traced) -> ir.Value:
    return torch_types.from_builtin(x.value, is_unsigned(x.dtype))


def _record(
    decompose: Callable[[dict[ir.Value, ir.Value]], Any], arguments: Sequence[Traced]
) -> _Template | None:
    """Records a template. Returns None if the decomposition has effects that it cannot replay."""
    types = [torch_types.value_tensor_type(x.value.type, is_unsigned(x.dtype)) for x in arguments]
    scratch = ir.Operation.create("scf.execute_region", regions=1, ip=False)
    block = scratch.regions[0].blocks.append(*types)
    apart = replace(CURRENT.get(), checks=[], checked={}, pairs={}, element_counts=[])
    effects, token = apart.effects(), CURRENT.set(apart)
    try:
        with ir.InsertionPoint(block):
            pairs = zip(arguments, block.arguments, strict=True)
            result = decompose({x.value: torch_types.to_builtin(own) for x, own in pairs})
            value = result.value
        steps = ops.operations(block)
        if apart.effects() != effects or not all(map(_is_repeatable, steps)):
            return None
        defined = [*block.arguments, *(each for op in steps for each in op.results)]
        numbers = {each: number for number, each in enumerate(defined)}
        return _Template(
            [_step(op, numbers) for op in steps], numbers[value], result.shape, result.dtype
        )
    finally:
        CURRENT.reset(token)
        scratch.erase()


def _is_repeatable(op: ir.Operation) -> bool:
    """Rejects regions, assertions (their messages name a line) and specially marked locations."""
    return bool(op.results) and not op.regions and op.location == ir.Location.current


def _step(op: ir.Operation, numbers: dict[ir.Value, int]) -> _Step:
    operands = [numbers.get(each, each) for each in op.operands]
    attributes = {name: op.attributes[name] for name in op.attributes}
    return _Step(op.name, [each.type for each in op.results], operands, attributes)
