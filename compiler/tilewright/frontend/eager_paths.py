"""Patches PyTorch's Python code where it would behave differently under export than eagerly."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from tilewright.frontend.programs import elements_of
from tilewright.frontend.snapshots import Snapshot

_ENCODE = nn.TransformerEncoder.forward
_RUNS_FOR_REAL = fake_tensor.should_allow_numbers_as_tensors


@contextlib.contextmanager
def followed() -> Iterator[None]:
    with (
        mock.patch.object(nn.TransformerEncoder, "forward", _encode),
        mock.patch.object(fake_tensor, "should_allow_numbers_as_tensors", _may_run_for_real),
    ):
        yield


def traced_data(model: Snapshot) -> contextlib.AbstractContextManager[object]:
    """Makes `x.data`, which bypasses the tracer, act as `x.detach()`. Refuses assignments to it."""

    def assign(tensor: Tensor, new: Tensor) -> None:
        if elements_of(tensor) != elements_of(new):
            names = (f"'{path}'" for path, each in model.tensors().items() if each is tensor)
            what = next(names, "a tensor")
            raise ValueError(f"it assigns to the `.data` of {what}; write to it with `copy_`")

    return mock.patch.object(Tensor, "data", property(Tensor.detach, assign))


def _may_run_for_real(operator: Any) -> bool:
    """Stops export from running `self.steps += 1` on the real tensor when that is no buffer."""
    return _RUNS_FOR_REAL(operator) and not operator._schema.is_mutable


def _encode(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Replaces `TransformerEncoder.forward`. Zeroes trailing padding, as eager's fast path does."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or src.dim() != 3 or not _may_drop_rows(self):
        return _ENCODE(self, src, mask, padding, is_causal)
    is_kept = padding == 0
    is_beyond = torch.arange(src.shape[1], device=src.device) >= is_kept.sum(1, keepdim=True)
    drops = (is_beyond != is_kept).all() | (not getattr(self, "mask_check", True))
    hidden = True if padding.dtype == torch.bool else -torch.inf
    padding = torch.zeros_like(padding).masked_fill(is_beyond, hidden).where(drops, padding)
    rows, layers = (drops & is_beyond).unsqueeze(-1), SimpleNamespace(layers=self.layers, norm=None)
    output = _ENCODE(layers, src.masked_fill(rows, 0), None, padding, is_causal)
    output = output.masked_fill(rows, 0)
    return output if self.norm is None else self.norm(output)


def _may_drop_rows(encoder: nn.TransformerEncoder) -> bool:
    is_allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    is_asked = getattr(encoder, "use_nested_tensor", False)
    return is_allowed and is_asked and not encoder.layers[0].training
