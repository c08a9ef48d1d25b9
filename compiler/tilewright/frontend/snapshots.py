"""Records and restores the Python state that a model can reach: attributes, items and variables.

A tensor is a leaf: a snapshot sees that it was replaced, but not that its elements were written.
"""

import contextlib
import copyreg
import functools
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tilewright.frontend.frames import is_users

# A larger container is data, such as a vocabulary. Only its fingerprint is kept, under the key
# "...", so a change to it is detected but cannot be undone.
_MAX_ITEMS, _MAX_ARRAY_BYTES = 10_000, 1 << 20
# The search is breadth-first and stops here. A model of a thousand layers has a tenth of this.
_MAX_VALUES = 500_000
_TRACER = ("torch", "numpy", "sympy", "tilewright", "tilewright_runtime")
_CLOSED_PACKAGES = {*sys.stdlib_module_names, *_TRACER}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"}
_PLAIN = (int, float, complex, str, bytes, torch.dtype, torch.device)
_ABSENT = object()

Entries = dict[Any, Any]


@dataclass(frozen=True)
class _Holder:
    """Access to the entries of one container or object. `spelling` formats a key within a path."""

    read: Callable[[], Entries]
    write: Callable[[Entries], object]
    spelling: str = ".{}"


class Snapshot:
    """All values reachable from a model at one time, by paths such as `layers.0.cache['keys']`."""

    def __init__(self, model: object) -> None:
        self.root = model
        self.values: dict[str, Any] = {}
        self._slots: dict[str, tuple[_Holder, Any]] = {}
        self._contents: list[tuple[_Holder, Entries]] = []
        self._outlines: dict[str, Any] = {}
        """Maps a container's path to its type, and an alias's path to the path first seen."""
        first, waiting = dict[int, str](), deque([("", model)])
        while waiting and len(self.values) < _MAX_VALUES:
            path, owner = waiting.popleft()
            if id(owner) in first:
                self._outlines[path] = first[id(owner)]
                continue
            for holder in _holders(owner, functools.partial(self._get, path), self.putter(path)):
                self._outlines[path] = type(owner)
                if not isinstance(owner, tuple):  # A tuple is rebuilt in each parent that has it.
                    first[id(owner)] = path
                self._contents.append((holder, entries := holder.read()))
                for key, value in entries.items():
                    inner = (path + holder.spelling.format(key)).removeprefix(".")
                    self.values[inner], self._slots[inner] = value, (holder, key)
                    waiting.append((inner, value))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: x for path, x in self.values.items() if isinstance(x, torch.Tensor)}

    def changes(self, later: "Snapshot") -> list[str]:
        """Lists the paths whose values were added, removed or replaced in `later`."""

        def is_same(path: str) -> bool:
            if path in self._outlines or path in later._outlines:
                return self._outlines.get(path) == later._outlines.get(path)
            return _is_same(self.values.get(path, _ABSENT), later.values.get(path, _ABSENT))

        return [path for path in self.values | later.values if not is_same(path)]

    def putter(self, path: str) -> Callable[[Any], object]:
        def put(value: Any) -> object:
            holder, key = self._slots[path]
            return holder.write(holder.read() | {key: value})

        return put

    def restore(self) -> None:
        for holder, entries in self._contents:
            now = holder.read()
            if now.keys() != entries.keys() or any(now[x] is not entries[x] for x in entries):
                holder.write(entries)

    def _get(self, path: str) -> Any:
        holder, key = self._slots[path]
        return holder.read()[key]


def _is_same(old: Any, new: Any) -> bool:
    """Compares two leaves. All weak references count as equal, since an RNN's call renews them."""
    if old is new or type(old) is not type(new):
        return old is new
    return isinstance(old, weakref.ref) or (isinstance(old, _PLAIN) and repr(old) == repr(new))


def _holders(owner: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> Iterator[_Holder]:
    """Yields accessors for the contents of `owner`. `get` and `put` access it in its parent."""
    match owner:
        case torch.Tensor() | ModuleType():
            return
        case dict() | list() | deque() | set() | tuple() if len(owner) > _MAX_ITEMS:
            yield _Holder(lambda: {"...": _fingerprint(owner)}, lambda _: None, "[{}]")
        case dict():
            yield _items(owner, spelling="[{!r}]")
        case list() | deque() | set():
            fill = owner.update if isinstance(owner, set) else owner.extend
            write = lambda new: (owner.clear(), fill(new.values()))  # noqa: E731
            yield _Holder(lambda: dict(enumerate(owner)), write, "[{}]")
        case tuple():
            make = getattr(owner, "_make", type(owner))
            yield _Holder(lambda: dict(enumerate(get())), lambda x: put(make(x.values())), "[{}]")
        case np.ndarray() if owner.nbytes <= _MAX_ARRAY_BYTES and not owner.dtype.hasobject:
            yield _Holder(lambda: {"...": owner.tobytes()}, functools.partial(_fill, owner), "[{}]")
        case np.ndarray() if owner.flags.writeable and not isinstance(owner, np.memmap):
            yield _Holder(lambda: {"...": _fingerprint(owner)}, lambda _: None, "[{}]")
        case MethodType():
            yield _attributes(owner, ["__self__", "__func__"], spelling="")
        case functools.partial():
            yield _attributes(owner, ["func", "args", "keywords"])
        case FunctionType():
            code = owner.__code__
            for name, cell in zip(code.co_freevars, owner.__closure__ or (), strict=True):
                yield _attributes(cell, ["cell_contents"], spelling=f".{name}")
            if is_users(code.co_filename):
                yield _items(owner.__globals__, _names_in(code).__contains__)
                yield _attributes(owner, ["__defaults__", "__kwdefaults__"])
        case type():
            if is_users(getattr(sys.modules.get(owner.__module__), "__file__", None) or ""):
                yield _attributes(owner, [x for x in vars(owner) if not _is_special(x)])
        case torch.nn.Module():
            yield from (_items(vars(owner)[each]) for each in _REGISTRIES)
            yield from (_items(vars(owner)[each], spelling=".hooks[{}]") for each in _HOOKS)
            yield _items(vars(owner), lambda name: name not in _BOOKKEEPING)
            yield _attributes(owner, ["__class__"])
        case _ if isinstance(owner, SimpleNamespace) or not is_closed(type(owner).__module__):
            if type(owner).__dictoffset__:
                yield _items(object.__getattribute__(owner, "__dict__"))
            yield _attributes(owner, ["__class__", *copyreg._slotnames(type(owner))])  # type: ignore[attr-defined]


def _items(
    mapping: Any, is_wanted: Callable[[Any], bool] = lambda _: True, spelling: str = ".{}"
) -> _Holder:
    def read() -> Entries:
        return {key: value for key, value in list(dict.items(mapping)) if is_wanted(key)}

    return _Holder(read, _writer(read, mapping.__setitem__, mapping.__delitem__), spelling)


def _attributes(owner: Any, names: Collection[str], spelling: str = ".{}") -> _Holder:
    def read() -> Entries:
        found = {}
        for name in names:
            with contextlib.suppress(AttributeError, KeyError, ValueError):  # it is not bound
                found[name] = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        return found

    put, remove = (functools.partial(each, owner) for each in (setattr, delattr))
    return _Holder(read, _writer(read, put, remove), spelling)


def _writer(
    read: Callable[[], Entries], put: Callable[[Any, Any], None], remove: Callable[[Any], None]
) -> Callable[[Entries], None]:
    def write(new: Entries) -> None:
        old = read()
        for key in old.keys() - new.keys():
            remove(key)
        for key, value in new.items():
            if old.get(key, _ABSENT) is not value:
                put(key, value)

    return write


def _fingerprint(data: Any) -> int:
    """Summarizes the elements of an array, or the items of a container without their insides."""
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return zlib.crc32(data.ravel(order="K").view(np.uint8).data)
    items = data.flat if isinstance(data, np.ndarray) else data
    if isinstance(data, dict):
        items = (*data, *data.values())
    return hash(tuple(repr(x) if isinstance(x, int | float) else id(x) for x in items))


def _fill(array: np.ndarray, new: Entries) -> None:
    if array.tobytes() != new["..."]:
        array[...] = np.frombuffer(new["..."], array.dtype).reshape(array.shape)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name != "__call__"


def is_closed(module: object) -> bool:
    """Tells whether a snapshot treats instances of the named module's classes as opaque leaves.

    Tracing itself changes such objects: loggers, locks, PyTorch's tables and SymPy's generator.
    """
    return str(module).partition(".")[0] in _CLOSED_PACKAGES
