"""One module around any causal language model, which advances several sequences in a call.

The model sees all the tokens as one row, so it reads its weights once. Only its attention tells the
sequences apart: it is called once for the single tokens, each with the keys of its own pages, and
once for the piece, whose tokens share theirs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.frontend.hugging_face.slots import Slots
from tilewright.frontend.hugging_face.widened import Widened
from tilewright_runtime.language.paging import Paging


class PagedModel(Widened):
    def __init__(self, model: Any, layers: Sequence[Any], paging: Paging, kind: str | None) -> None:
        """`layers` are those of the cache that the model makes for itself."""
        super().__init__(model)
        windows = [pool.window for pool in paging.pools]
        self.paging = paging
        self.pool_of = [windows.index(x if x in windows else 0) for x in map(window_of, layers)]
        self.cache = torch.nn.ModuleList(
            Slots(layer, paging.pools[pool].pages * paging.page, kind)
            for layer, pool in zip(layers, self.pool_of, strict=True)
        )

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        pages: Tensor,
        piece_tokens: Tensor,
        piece_positions: Tensor,
        piece_pages: Tensor,
        wanted: Tensor,
    ) -> Tensor:
        """See `Paging.arguments`. The result has a row of logits for each of the `wanted`."""
        cache = _Pages(self, positions, pages, piece_positions, piece_pages)
        keywords = self.accepted(
            cache=cache, position_ids=cache.positions[None], use_cache=True, logits_to_keep=wanted
        )
        find = ALL_ATTENTION_FUNCTIONS.get_interface
        with mock.patch.object(
            ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *x: partial(cache.attend, find(*x))
        ):
            logits = self.in_f32(torch.cat([tokens, piece_tokens])[None], **keywords).logits[0]
        return logits if "logits_to_keep" in keywords else logits[wanted]


class _Pages(hf.Cache):
    """The model takes it for a cache with a slot for each position, and computes its masks so."""

    def __init__(
        self,
        model: PagedModel,
        positions: Tensor,
        pages: Tensor,
        piece_positions: Tensor,
        piece_pages: Tensor,
    ) -> None:
        super().__init__(layers=[])
        self._model, self._counts = model, [positions.shape[0], piece_positions.shape[0]]
        self.positions = torch.cat([positions, piece_positions])
        page = model.paging.page
        every = torch.arange(pages.shape[2] * page)

        def slots(table: Tensor, at: Tensor) -> Tensor:
            return table.gather(1, at // page) * page + at % page

        self._seen, self._written = [], []
        for own, of_piece in zip(pages, piece_pages[:, None], strict=True):
            self._seen.append([slots(x, every.expand(x.shape[0], -1)) for x in (own, of_piece)])
            new = slots(own, positions[:, None])[:, 0], slots(of_piece, piece_positions[None])[0]
            self._written.append(torch.cat(new))
        self._length, self._stand_ins = every.shape[0], list[tuple[Tensor, int]]()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """The new keys stand for all of the layer's, until attention asks for them."""
        slots = self._written[self._model.pool_of[layer_idx]]
        self._model.cache[layer_idx].write(slots, keys, values)
        self._stand_ins.append((keys, layer_idx))
        return keys, values

    def attend(
        self,
        own: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        _value: Tensor,
        attention_mask: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Attends with the model's `own` function, once for the singles and once for the piece."""
        layer = next((layer for stand_in, layer in self._stand_ins if stand_in is key), None)
        if layer is None:
            raise ValueError("its attention changes the keys after it takes them from the cache")
        slots, seen = self._model.cache[layer], self._seen[self._model.pool_of[layer]]
        own = _sdpa if own is ALL_ATTENTION_FUNCTIONS["sdpa"] else own
        singly, together = zip(
            *(x.split(self._counts, 2) for x in (query, attention_mask)), strict=True
        )
        # A matmul would compare the strides of a slice, which export records as a guard on sizes.
        singles, piece = (
            own(
                module,
                queries.clone(memory_format=torch.contiguous_format),
                *slots.read(places),
                mask,
                **options,
            )[0]
            for (queries, mask), places in zip(
                ([x.transpose(0, 2) for x in singly], together), seen, strict=True
            )
        )
        return torch.cat([singles.transpose(0, 1), piece], 1), None

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Returns an offset for each row. The model adds the row's number to get its position."""
        return self.positions - torch.arange(self.positions.shape[0])

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0


def _sdpa(_module: Any, *tensors: Tensor, scaling: float | None = None, **_: Any) -> Any:
    """The library's own reshapes its result in a way that an empty one does not allow."""
    rows = scaled_dot_product_attention(*tensors, scale=scaling, enable_gqa=True)
    return rows.transpose(1, 2), None


def window_of(layer: Any) -> int:
    """Returns the positions that a layer of the model's own cache keeps, or 0 for all."""
    return getattr(layer, "sliding_window", None) or 0
