"""The buffers of one layer of a cache, which hold a key and a value in each slot."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_TYPES = {"f32": np.float32, "f16": np.float16, "int8": np.int8}
_PARTS = ("keys", "values")


class Slots(torch.nn.Module):
    """In int8, each head of a key or a value has a scale, at which its largest element is 127."""

    def __init__(self, observed: Any, count: int, kind: str | None = None) -> None:
        """`observed` is a layer of the cache that the model makes for itself."""
        super().__init__()
        self._kind = kind or "f32"
        for name in _PARTS:
            _, heads, _, size = getattr(observed, name).shape
            self._add(name, (1, heads, count, size), _TYPES[self._kind])
            if self._kind == "int8":
                self._add(f"{name}_scales", (1, heads, count, 1), np.float32)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for name, new in zip(_PARTS, (keys, values), strict=True):
            stored = getattr(self, name)
            if self._kind == "int8":
                scales = new.abs().amax(-1, keepdim=True) / 127 + torch.finfo().tiny
                getattr(self, f"{name}_scales").index_copy_(2, slots, scales)
                new = (new / scales).round()
            elif self._kind == "f16":  # an infinity would spoil every query, masked or not
                new = new.clamp(torch.finfo(stored.dtype).min, torch.finfo(stored.dtype).max)
            stored.index_copy_(2, slots, new.to(stored.dtype))

    def read(self, slots: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The keys and values in f32: of all slots, or of a sequence for each row of `slots`."""

        def chosen(name: str) -> Tensor:
            stored = getattr(self, name)
            return stored if slots is None else stored[0][:, slots].transpose(0, 1)

        def decoded(name: str) -> Tensor:
            wide = chosen(name).float()
            return wide * chosen(f"{name}_scales") if self._kind == "int8" else wide

        return decoded("keys"), decoded("values")

    def _add(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Unlike torch's zeros, numpy's take no memory until they are written."""
        self.register_buffer(name, torch.from_numpy(np.zeros(shape, dtype)))
