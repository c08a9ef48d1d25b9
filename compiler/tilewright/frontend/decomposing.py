"""The dispatch mode that decomposes each operator on traced tensors, down to primitives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from tilewright.frontend.decompositions import find_decomposition
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.folding import evaluated
from tilewright.frontend.recording.replay import Replayer
from tilewright.frontend.recording.symbols import static
from tilewright.frontend.recording.traced import CURRENT, Traced

_PURE_NAMES = {"zero_": "zeros_like", "normal_": "normal_functional"}


class Decomposing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._replayer = Replayer()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with self:
            args, kwargs = tree_map_only(Tensor, _traced, (args, kwargs or {}))
            if func is torch.ops.aten.dropout_.default and not args[2]:
                return args[0]
            if pure := _without_effect(func):
                return _in_place(func, pure, args, kwargs)
            if func._schema.is_mutable:
                return find_decomposition(func)(*args, **kwargs)
            if (values := evaluated(func, args, kwargs)) is not None:
                results = primitives.constant(values, CURRENT.get().name_of(args[0]))
            else:
                results = self._replayer.call(func, find_decomposition(func), args, kwargs)
            if not _is_new(results, args, kwargs):
                results = tree_map_only(Tensor, lambda each: _traced(each).snapshot(), results)
            if func.is_view:
                _link_views(results, args[0], lambda base: func(base, *args[1:], **kwargs))
            return results


def _is_new(result: Any, *arguments: Any) -> bool:
    """Tells whether the result aliases no other tensor, which spares it a slow snapshot."""
    is_own = isinstance(result, Traced) and result.base is None
    return is_own and all(result is not each for each in tree_flatten(arguments)[0])


def _traced(x: Tensor) -> Traced:
    if isinstance(x, Traced):
        return x
    if x.numel() != 1:
        return primitives.constant(x)
    with torch.utils._python_dispatch._disable_current_modes():
        number = x.item()
    result = primitives.full(x.shape, number, x.dtype)
    result.constant = x
    return result


def _without_effect(func: Any) -> Callable[..., Tensor] | None:
    """Returns the pure counterpart of an operator such as `add_` or `add.out`, or else None."""
    name = func._schema.name.partition("::")[2]
    written = [each.name for each in func._schema.arguments if each.is_write]
    if written == ["out"] or (written == ["self"] and name.endswith("_")):
        name = _PURE_NAMES.get(name) or name.removesuffix("_")
        return getattr(getattr(torch.ops, func.namespace), name, None)
    return None


def _in_place(func: Any, pure: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    target = kwargs.pop("out") if "out" in kwargs else args[0]
    new = primitives.convert(pure(*args, **kwargs), target.dtype)
    if (
        torch.Tag.inplace_view in func.tags
        or target.dim() != new.dim()
        or 0 in map(static, target.shape)
    ):
        target.assign(new)
        target.base = None
        with torch.utils._python_dispatch._disable_current_modes():
            target.data = new
    else:
        _write(target, new)
    return target


def _write(target: Traced, new: Tensor) -> None:
    """Assigns `new` to a tensor. If that is a view, also scatters the elements into its base."""
    # Applying the same view to 0, 1, 2, ... gives each element's index in the base.
    if target.base is not None:
        base, replay = target.base
        count = math.prod(base.shape)
        indices = replay(primitives.iota(count).view(base.shape)).flatten()
        _write(base, base.flatten().index_put([indices], new.flatten()).view(base.shape))
    target.assign(new)


def _link_views(results: Any, base: Traced, replay: Callable[[Traced], Any]) -> None:
    for position, view in enumerate(tree_flatten(results)[0]):
        if view.dtype == base.dtype:  # otherwise this is a copy that `to` has made
            view.make_view_of(base, lambda x, at=position: _pick(replay, x, at))


def _pick(replay: Callable[[Traced], Any], base: Traced, position: int) -> Traced:
    return tree_flatten(replay(base))[0][position].to(base.dtype)
