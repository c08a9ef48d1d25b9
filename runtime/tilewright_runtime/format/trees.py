"""The nesting of a program's arguments and results, in a form that JSON can hold.

A tree is a leaf, `{"constant": value}`, `{"tuple" or "list": [tree, ...]}`, or
`{"dict", "record" or "namedtuple": [[key, tree], ...]}`. Its leaves, read left to right, are the
entry point's operands or results. A leaf is `"tensor"`; `"number"`, which the entry point has as a
tensor of rank 0; or `"complex"`, which it has as a real tensor with a last axis of two.
"""

import operator
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.tensors import as_complex, as_pairs, is_complex

Tree = Any
TENSOR, NUMBER, COMPLEX = "tensor", "number", "complex"


class Record(dict[str, Any]):
    """A substitute for a dataclass, such as a model's output. Fields go by name or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def leaves(tree: Tree) -> list[str]:
    """Lists a tree's leaves from left to right, or raises ValueError if it is malformed."""
    match tree:
        case "tensor" | "number" | "complex":
            return [tree]
        case {"constant": _}:
            return []
        case {"tuple": [*children]} | {"list": [*children]}:
            return [leaf for child in children for leaf in leaves(child)]
        case {"dict": [*entries]} | {"record": [*entries]} | {"namedtuple": [*entries]}:
            if "namedtuple" in tree:
                _named_tuple_class(tuple(key for key, _ in entries))
            if all(isinstance(key, str | int) for key, _ in entries):
                return [leaf for _, child in entries for leaf in leaves(child)]
    raise ValueError(f"{tree!r:.80} is no nesting of tensors")


def leaf_names(tree: Tree, name: str = "") -> Iterator[str]:
    """Yields a name such as `hidden.0` for each leaf. A leaf under no key has the empty name."""
    match tree:
        case {"tuple": children} | {"list": children}:
            for index, child in enumerate(children):
                yield from leaf_names(child, name and f"{name}.{index}")
        case {"dict": entries} | {"record": entries} | {"namedtuple": entries}:
            for key, child in entries:
                yield from leaf_names(child, f"{name}.{key}" if name else str(key))
        case str():
            yield name


def flatten(tree: Tree, value: Any, where: str) -> Iterator[Any]:
    """Yields the tensors of `value`, which must be nested like `tree`."""
    match tree:
        case {"constant": constant}:
            if type(value) is not type(constant) or repr(value) != repr(constant):
                raise ArgumentError(
                    f"{where} was fixed to {constant!r} at compile time, but is {value!r}; "
                    "compile again for another value"
                )
        case {"tuple": children} | {"list": children}:
            if not isinstance(value, tuple | list) or len(value) != len(children):
                raise ArgumentError(f"{where} must be a tuple or list of {len(children)} items")
            for index, (child, item) in enumerate(zip(children, value, strict=True)):
                yield from flatten(child, item, f"{where}[{index}]")
        case {"namedtuple": entries}:
            yield from flatten({"tuple": [child for _, child in entries]}, value, where)
        case {"record": entries} if not isinstance(value, Mapping):
            fields = {key: getattr(value, key) for key, _ in entries if hasattr(value, key)}
            yield from flatten(tree, fields, where)
        case {"dict": entries} | {"record": entries}:
            keys = [key for key, _ in entries]
            if not isinstance(value, Mapping) or set(value) != set(keys):
                got = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
                raise ArgumentError(f"{where} must have the keys {keys}, got {got}")
            for key, child in entries:
                yield from flatten(child, value[key], f"{where}[{key!r}]")
        case "complex":
            if not is_complex(value):
                kind = getattr(value, "dtype", type(value).__name__)
                raise ArgumentError(f"{where} must be a complex tensor, got {kind}")
            yield as_pairs(value)
        case "number":
            yield _as_tensor(value, where)
        case _:
            yield value


def _as_tensor(number: Any, where: str) -> np.ndarray:
    try:
        return np.array(operator.index(number), np.int64)
    except (TypeError, OverflowError):
        raise ArgumentError(f"{where} must be an integer of 64 bits, got {number!r:.80}") from None


def unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    """Nests `tensors` like `tree`."""
    match tree:
        case {"constant": constant}:
            return constant
        case {"tuple": children}:
            return tuple(unflatten(child, tensors) for child in children)
        case {"list": children}:
            return [unflatten(child, tensors) for child in children]
        case {"dict": entries}:
            return {key: unflatten(child, tensors) for key, child in entries}
        case {"record": entries}:
            return Record(unflatten({"dict": entries}, tensors))
        case {"namedtuple": entries}:
            fields = unflatten({"dict": entries}, tensors)
            return _named_tuple(tuple(fields), tuple(fields.values()))
        case "complex":
            return as_complex(next(tensors))
    return next(tensors).item() if tree == NUMBER else next(tensors)


def _named_tuple(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple_class(names)(*values)


@cache
def _named_tuple_class(names: tuple[str, ...]) -> Any:
    def pickled(self: tuple[Any, ...]) -> Any:
        return _named_tuple, (names, tuple(self))

    return type("Result", (namedtuple("Result", names),), {"__reduce__": pickled})
