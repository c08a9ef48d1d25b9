"""Takes apart a buffer that stacks several, such as the caches of all layers.

With `cache[layer]` as a tensor of its own, its writes stay in place and the layers share kernels.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

_SELECT, _SCATTER = torch.ops.aten.select.int, torch.ops.aten.select_scatter.default
# Each part becomes an argument of the entry point, which adds to the cost of every call.
_MAX_PARTS = 512


def unstack(buffer: Node, final: Node | None, most: int) -> int:
    """Rewrites the graph to treat up to `most` leading axes as nested lists. Returns how many.

    `final` is the buffer's value after the call, unless the graph only reads it.
    """
    shape, levels = buffer.meta["val"].shape, 0
    versions, outputs = _versions([buffer]), buffer.graph.output_node().args[0]
    if final is not None and (final not in versions or outputs.count(final) > 1):
        return 0
    while levels < most and 1 < shape[: levels + 1].numel() <= _MAX_PARTS:
        users = {x for node in versions for x in node.users if (node, x.op) != (final, "output")}
        users = {each for each in users if each.target is not _put}  # rewritten for the level above
        if not all(_takes_one_part(each, versions) for each in users):
            break
        for each in users:
            is_read, (stack, *part, _, index) = each.target is _SELECT, each.args
            each.target, each.args = operator.getitem if is_read else _put, (stack, index, *part)
        versions = _versions([each for each in users if each.target is operator.getitem])
        levels += 1
        if not all(each.args[2] in versions for each in users if each.target is _put):
            break
    return levels


def parts_of(values: torch.Tensor, levels: int) -> Any:
    return [parts_of(each, levels - 1) for each in values] if levels else values


def _versions(first: Sequence[Node]) -> set[Node]:
    """Returns the nodes, and every later version of them that `select_scatter` produces."""
    found = list(first)
    for node in found:  # the list grows during the loop
        found += [x for x in node.users if x.target is _SCATTER and x.args[0] is node]
    return set(found)


def _takes_one_part(user: Node, versions: set[Node]) -> bool:
    if user.target not in (_SELECT, _SCATTER):
        return False
    stack, *part, axis, index = user.args
    example = stack.meta["val"]
    fits = all(
        (x.meta["val"].dtype, tuple(map(str, x.meta["val"].shape)))
        == (example.dtype, tuple(map(str, example.shape[1:])))
        for x in part
    )
    return stack in versions and axis == 0 and isinstance(index, int) and fits


def _put(stack: list[Any], index: int, part: Any) -> list[Any]:
    changed = list(stack)
    changed[index] = part
    return changed
