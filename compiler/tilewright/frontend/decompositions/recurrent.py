"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as a loop over time for each layer and direction.

The inputs of all steps are projected before the loop, by one contraction.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.frontend.decompositions.registry import OURS, aten, decomposes
from tilewright.frontend.recording import control
from tilewright.frontend.recording.control import Carried

Cell = Callable[..., list[Tensor]]
"""A function from (projected input, projected hidden state, *state) to the next state."""


def _lstm_cell(x: Tensor, projected: Tensor, _hidden: Tensor, cell: Tensor) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (x + projected).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru_cell(x: Tensor, projected: Tensor, hidden: Tensor) -> list[Tensor]:
    inputs, own = x.chunk(3, -1), projected.chunk(3, -1)
    reset, update = ((inputs[at] + own[at]).sigmoid() for at in (0, 1))
    candidate = (inputs[2] + reset * own[2]).tanh()
    return [(hidden - candidate) * update + candidate]


CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda x, projected, _: [(x + projected).tanh()],
    "rnn_relu": lambda x, projected, _: [(x + projected).relu()],
}
"""The cell of each recurrent operator, by its name in PyTorch."""


@decomposes("tilewright::recurrent")
def recurrent(
    kind: str,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    _has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    """Returns the last layer's outputs, then each part of the final state, stacked over layers."""
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions, finals = 1 + is_bidirectional, list[list[Tensor]]()
    count = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if is_batch_first else x
    torch._check(x.shape[0] > 0)
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, is_training and layer > 0), []
        for at in range(layer * directions, (layer + 1) * directions):
            own, state = parameters[at * count :][:count], [each[at] for each in initial]
            state, output = _over_time(CELLS[kind], x, state, own, at % directions == 1)
            finals.append(state)
            outputs.append(output)
        x = torch.cat(outputs, -1)
    x = x.transpose(0, 1) if is_batch_first else x
    return [x, *map(torch.stack, zip(*finals, strict=True))]


def _over_time(
    cell: Cell, x: Tensor, initial: Carried, parameters: Sequence[Tensor], reverse: bool
) -> tuple[list[Any], Tensor]:
    """Runs one layer in one direction. Returns its final state and its outputs."""
    # The parameters are two weights, and then optionally two biases and a projection.
    input_weight, hidden_weight, *others = parameters
    input_bias, hidden_bias = others[:2] if len(others) > 1 else (None, None)

    def step(state: Carried, rows: list[Tensor]) -> tuple[Carried, list[Tensor]]:
        hidden, *rest = cell(rows[0], F.linear(state[0], hidden_weight, hidden_bias), *state)
        hidden = F.linear(hidden, others[-1]) if len(others) % 2 else hidden
        return [hidden, *rest], [hidden]

    state, (output,) = control.scan(step, initial, [F.linear(x, input_weight, input_bias)], reverse)
    return state, output


OURS.update({getattr(aten, kind).input: partial(recurrent, kind) for kind in CELLS})
