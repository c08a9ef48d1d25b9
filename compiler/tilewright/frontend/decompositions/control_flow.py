"""Decompositions of higher-order operators. The interpreter passes each subgraph as a function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import decomposes
from tilewright.frontend.recording import control
from tilewright.frontend.recording.control import Carried

Subgraph = Callable[..., Any]
higher_order = torch.ops.higher_order


@decomposes(higher_order.cond)
def cond(predicate: Any, then: Subgraph, otherwise: Subgraph, operands: Carried) -> list[Any]:
    return control.branch(predicate, lambda: then(*operands), lambda: otherwise(*operands))


@decomposes(higher_order.while_loop)
def while_loop(goes_on: Subgraph, body: Subgraph, initial: Carried, others: Carried) -> list[Any]:
    return control.repeat_while(
        lambda state: goes_on(*state, *others), lambda state: body(*state, *others), initial
    )


@decomposes(higher_order.scan)
def scan(body: Subgraph, initial: Carried, inputs: Sequence[Tensor], others: Carried) -> list[Any]:
    def step(state: Carried, rows: list[Tensor]) -> tuple[Carried, Sequence[Tensor]]:
        results = body(*state, *rows, *others)
        return results[: len(state)], results[len(state) :]

    state, outputs = control.scan(step, initial, inputs)
    return [*state, *outputs]


@decomposes(higher_order.map_impl)
def map_(body: Subgraph, inputs: Sequence[Tensor], others: Carried) -> list[Any]:
    return scan(body, [], inputs, others)
