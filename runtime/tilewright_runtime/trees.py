"""The nesting of a program's arguments and results, in a form that JSON can hold.

A tree is `"tensor"`, `{"constant": value}`, `{"tuple": [tree, ...]}`, `{"list": [tree, ...]}` or
`{"dict": [[key, tree], ...]}`. Its tensors, read left to right, are the entry point's operands.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tilewright_runtime.errors import ArgumentError

Tree = Any
TENSOR = "tensor"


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
        case {"dict": entries}:
            keys = [key for key, _ in entries]
            if not isinstance(value, Mapping) or set(value) != set(keys):
                got = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
                raise ArgumentError(f"{where} must have the keys {keys}, got {got}")
            for key, child in entries:
                yield from flatten(child, value[key], f"{where}[{key!r}]")
        case _:
            yield value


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
    return next(tensors)
