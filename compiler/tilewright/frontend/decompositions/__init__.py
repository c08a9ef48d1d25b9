"""Decompositions, which express each PyTorch operator in simpler ones.

PyTorch's own decompositions do most of this. Ours connect the operators that those end in to our
primitives, fill the gaps, and replace the few that differ from eager PyTorch.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch._refs.nn.functional  # importing these registers their decompositions
import torch._refs.special
from torch._decomp import decomposition_table

from tilewright.frontend.custom_operators import REGISTERED
from tilewright.frontend.decompositions.registry import OURS

for _module in pkgutil.iter_modules(__path__):  # importing each registers its decompositions
    importlib.import_module(f"{__name__}.{_module.name}")


class Unsupported(NotImplementedError):
    def __init__(self, operator: Any) -> None:
        super().__init__(str(operator))
        self.operator = operator


def find_decomposition(operator: Any) -> Callable[..., Any]:
    keys = operator, operator.overloadpacket, operator._schema.name
    if found := REGISTERED.get(operator) or next(filter(None, map(OURS.get, keys)), None):
        return found
    # The table's entries for composite operators are never used by PyTorch, and some are wrong.
    if operator._can_decompose():
        return operator.decompose
    if operator in decomposition_table:
        return decomposition_table[operator]
    if torch.Tag.view_copy in operator.tags:
        return getattr(torch.ops.aten, operator.overloadpacket.__name__.removesuffix("_copy"))
    raise Unsupported(operator)
