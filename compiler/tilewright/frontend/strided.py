"""`as_strided` and its relatives, which address the storage that eager PyTorch would have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.frontend.programs import named_arguments
from tilewright.frontend.recording.traced import CURRENT

aten = torch.ops.aten
STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def call_strided(node: Node, values: Mapping[Node, Any]) -> Any:
    """Records a strided operator on the tensor that owns the storage, permuted to memory order."""
    # Traced tensors have no storage, so the layout comes from export's example values.
    given = dict(torch.fx.map_arg(named_arguments(node), values.get))
    symbols = CURRENT.get().symbols
    is_write = node.target is aten.as_strided_scatter.default
    with _disable_current_modes():
        view = node.args[0].meta["val"]
        owner = node.args[0] if is_write else _owner(node.args[0])
        order, start = _order_in_memory(owner), owner.meta["val"].storage_offset()
    if (offset := given.pop("storage_offset", None)) is None:
        offset = symbols.adopt(view.storage_offset())
    _, *others = given.values()
    result = node.target(values[owner].permute(order), *others, offset - symbols.adopt(start))
    return result.permute(sorted(order, key=order.__getitem__)) if is_write else result


def _owner(view: Node) -> Node:
    """Returns the earliest node whose tensor has the same storage and dtype as `view`."""
    own, source = view.meta["val"], next(iter(view.all_input_nodes), None)
    while source is not None and not torch.is_tensor(source.meta.get("val")):  # such as a split
        source = next(iter(source.all_input_nodes), None)
    if source is None or source.meta["val"].dtype != own.dtype:
        return view
    return _owner(source) if torch._C._is_alias_of(source.meta["val"], own) else view


def _order_in_memory(node: Node) -> list[int]:
    tensor = node.meta["val"]
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    if node.op == "placeholder" or not is_non_overlapping_and_dense_or_false(tensor):
        raise NotImplementedError("the tensor that owns its memory is not contiguous")
    return sorted(range(tensor.dim()), key=lambda axis: -optimization_hint(tensor.stride(axis)))
