"""Keeps export from unrolling the time steps of `nn.RNN`, `nn.GRU` and `nn.LSTM`.

PyTorch finds the shapes of their results by running every step, which fixes the length and takes
time. While we trace, they call an operator that states its shapes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from tilewright.frontend.decompositions.recurrent import CELLS

_SCHEMA = (
    "(str kind, Tensor x, Tensor[] initial, Tensor[] parameters, bool has_biases, int layers, "
    "float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)


@contextmanager
def opaque_rnns() -> Iterator[None]:
    layers: dict[str, Any] = {kind: partial(_layers, kind) for kind in CELLS}
    with (
        mock.patch.multiple(torch._VF, **layers),
        mock.patch.object(torch.nn.utils.rnn, "_packed_sequence_init_args", _refuse_packing),
    ):
        yield


def _refuse_packing(*_fields: Any) -> NoReturn:
    raise ValueError(
        "a PackedSequence has a batch of another size in each step, which depends on the data; "
        "give the layer the padded batch and take each sequence's output at its own length, or, "
        "if the layer is bidirectional, call the program on one sequence of a dynamic length"
    )


def _layers(kind: str, x: Tensor, initial: Any, parameters: Any, *settings: Any) -> Any:
    if torch.is_autocast_enabled(x.device.type):
        return getattr(torch, kind)(x, initial, parameters, *settings)
    initial = [initial] if isinstance(initial, Tensor) else list(initial)
    return tuple(_recurrent(kind, x, initial, parameters, *settings))


@torch.library.custom_op("tilewright::recurrent", mutates_args=(), schema=_SCHEMA)
def _recurrent(kind: str, x: Tensor, initial: Sequence[Tensor], *others: Any) -> list[Tensor]:
    results = getattr(torch, kind)(x, initial if kind == "lstm" else initial[0], *others)
    return [each.contiguous() for each in results]


@_recurrent.register_fake
def _shapes(_kind: str, x: Tensor, initial: Sequence[Tensor], *others: Any) -> list[Tensor]:
    features = initial[0].shape[-1] * (1 + others[-2])
    return [x.new_empty(*x.shape[:-1], features), *(x.new_empty(y.shape) for y in initial)]
