"""The cache of keys and values that a compiled model keeps in its buffers.

Each layer has a pool of slots. A step says which slots its rows write, and which each of them
sees, so one class serves a contiguous cache, a paged one, beams, and the encoder's source.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from tilewright.frontend.hugging_face.attention import Attention, narrowed
from tilewright_runtime.language.paging import Pool

_TYPES = {"f32": np.float32, "f16": np.float16, "int8": np.int8}
_PARTS = ("keys", "values")


class LayerCache(torch.nn.Module):
    """One layer's buffers. Its pool says what they hold, and whether they can rewind.

    In int8, each head of a key or a value has a scale, at which its largest element is 127.
    """

    def __init__(self, observed: Any, pool: Pool, page: int, kind: str | None) -> None:
        """Takes the shapes from `observed`, a layer of the cache that the model makes itself."""
        super().__init__()
        self.pool, self.page, self._kind = pool, page, kind or "f32"
        for name in _PARTS:
            _, heads, _, size = getattr(observed, name).shape
            self._add(name, (1, heads, pool.pages * page, size), _TYPES[self._kind])
            if self._kind == "int8":
                self._add(f"{name}_scales", (1, heads, pool.pages * page, 1), np.float32)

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
        """Returns the keys and values in f32: of all slots, or a batch by the rows of `slots`."""

        def chosen(name: str) -> Tensor:
            stored = getattr(self, name)
            return stored if slots is None else stored[0][:, slots].transpose(0, 1)

        def decoded(name: str) -> Tensor:
            wide = chosen(name).float()
            return wide * chosen(f"{name}_scales") if self._kind == "int8" else wide

        return decoded("keys"), decoded("values")

    def _add(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Adds a buffer of numpy's zeros, which unlike torch's take no memory until written."""
        self.register_buffer(name, torch.from_numpy(np.zeros(shape, dtype)))


class Group(NamedTuple):
    """Consecutive rows of a step that attend in one call, as a batch of sets of keys."""

    slots: Tensor
    """The slots of each set, in the order of their positions."""
    queries: int
    """The number of rows that see each set."""
    visible: Tensor | None = None
    """Which of those slots are in use, unless the model's own mask tells."""

    @property
    def rows(self) -> int:
        return self.slots.shape[0] * self.queries


class Access(NamedTuple):
    """How a step uses the layers of one pool."""

    written: Tensor | None
    """The slot of each row, or None if the cache is already filled."""
    groups: Sequence[Group] = ()
    """The groups of rows. If there are none, the model itself attends to all the slots in order."""


class StepCache(hf.Cache):
    """The cache that the model sees in one step, which looks as if slot i held position i.

    The model computes its masks for such a cache. Where the slots lie otherwise, it gets only
    placeholders for the keys, and `attend` reads the real ones.
    """

    def __init__(
        self,
        layers: Sequence[LayerCache],
        accesses: Mapping[Pool, Access],
        length: int,
        offset: Tensor,
        is_batch: bool = False,
    ) -> None:
        """Takes the number of positions, and the offset from each row's number to its position.

        The model sees the rows as one sequence, or with `is_batch` as a batch of single tokens.
        """
        super().__init__(layers=[])
        self._layers, self._accesses, self._length, self._offset = layers, accesses, length, offset
        self._is_batch, self._placeholders = is_batch, list[tuple[Tensor, LayerCache]]()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        layer = self._layers[layer_idx]
        written, groups = self._accesses[layer.pool]
        assert written is not None
        layer.write(written, *(x.transpose(0, 2) if self._is_batch else x for x in (keys, values)))
        if not groups:
            return layer.read()
        if self._is_batch:  # a bias by relative position takes the length from the keys
            keys, values = (x.expand(-1, -1, self._length, -1) for x in (keys, values))
        self._placeholders.append((keys, layer))
        return keys, values

    def filled(self, layers: Sequence[LayerCache]) -> hf.Cache:
        """Returns a cache of placeholders for cross-attention, whose keys are already there."""
        made = []
        for layer in layers:
            keys, values = (
                torch.zeros(()).expand(*x.shape[:2], layer.page, x.shape[3])
                for x in (layer.keys, layer.values)
            )
            self._placeholders.append((keys, layer))
            made.append(SimpleNamespace(keys=keys, values=values))
        return hf.Cache(layers=made)

    def attend(
        self,
        own: Attention,
        module: Any,
        query: Tensor,
        key: Tensor,
        _value: Tensor,
        attention_mask: Tensor | None,
        position_bias: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Calls the model's `own` attention for each group of rows, with the keys in its slots."""
        if (layer := next((y for x, y in self._placeholders if x is key), None)) is None:
            raise ValueError("its attention changes the keys after it takes them from the cache")
        groups, results = self._accesses[layer.pool].groups, []
        parts = (self._split(x, groups) for x in (query, attention_mask, position_bias))
        for group, queries, mask, bias in zip(groups, *parts, strict=True):
            # A matmul would compare the strides of a slice, which export records as a guard.
            queries = queries.clone(memory_format=torch.contiguous_format)
            mask = mask if group.visible is None else narrowed(mask, group.visible)
            extra = {} if bias is None else {"position_bias": bias}
            rows, _ = own(module, queries, *layer.read(group.slots), mask, **options, **extra)
            results.append(rows.flatten(0, 1))
        return torch.cat(results).unsqueeze(int(self._is_batch)), None

    def _split(self, x: Tensor | None, groups: Sequence[Group]) -> list[Any]:
        """Rearranges the model's queries or mask into a batch for each group."""
        if x is None:
            return [None] * len(groups)
        counts = [each.rows for each in groups]
        rows = x[:, :, 0].expand(sum(counts), -1, -1) if self._is_batch else x[0].transpose(0, 1)
        return [
            part.unflatten(0, (group.slots.shape[0], group.queries)).transpose(1, 2)
            for part, group in zip(rows.split(counts), groups, strict=True)
        ]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._offset

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0
