"""One module around any language model, whose forward it calls unchanged, a step at a time.

Its methods are the entry points of the runtime's calling conventions. They differ only in how their
arguments name the slots of the cache. All the rows of a step go through the model together, so it
reads its weights once, and only its attention tells the sequences apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from tilewright.frontend.hugging_face.attention import intercepted
from tilewright.frontend.hugging_face.cache import Access, Group, LayerCache, StepCache
from tilewright.frontend.hugging_face.widened import Widened
from tilewright_runtime.language.paging import Paging


class Decoder(Widened):
    def __init__(
        self, model: Any, observed: Any, paging: Paging, kind: str | None, source_rows: int = 0
    ) -> None:
        """Takes in `observed` an output of the model, with the cache that it makes for itself.

        `kind` is the type of the cache, and the encoder makes at most `source_rows` rows.
        """
        super().__init__(model)
        self.paging, (own, cross) = paging, cache_layers(observed)
        pools = {each.window: each for each in paging.token_pools}
        self.cache = torch.nn.ModuleList(
            LayerCache(x, pools.get(window_of(x)) or pools[0], paging.page, kind) for x in own
        )
        self.memory = torch.nn.ModuleList(
            LayerCache(x, paging.pools[-1], source_rows, kind) for x in cross
        )
        self._pads_source = bool(cross) and model.main_input_name == "input_ids"
        if self._pads_source:
            self.register_buffer("source_lengths", torch.zeros(paging.streams, dtype=torch.int64))
        if cross:
            self._encoded_shape = 1, source_rows, observed.encoder_last_hidden_state.shape[-1]

    def contiguous(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Feeds i64[1, T] at i64[T], and returns the last token's logits, f32[1, vocabulary]."""
        accesses = dict.fromkeys(self.paging.pools, Access(positions))
        cache = StepCache(self.cache, accesses, self.paging.page, _offsets(positions))
        keywords = self.accepted(
            cache=cache, position_ids=positions[None], use_cache=True, logits_to_keep=1
        )
        return self.in_f32(tokens, **keywords).logits[:, -1]

    def paged(
        self,
        tokens: Tensor,
        positions: Tensor,
        pages: Tensor,
        piece_tokens: Tensor,
        piece_positions: Tensor,
        piece_pages: Tensor,
        wanted: Tensor,
    ) -> Tensor:
        """Takes what `Paging.arguments` makes, and returns the logits of the `wanted` rows."""
        page, all_positions = self.paging.page, torch.cat([positions, piece_positions])
        every, accesses = torch.arange(pages.shape[2] * page), {}

        def slots(tables: Tensor, at: Tensor) -> Tensor:
            return tables.gather(1, at // page) * page + at % page

        for pool, own, shared in zip(self.paging.pools, pages, piece_pages[:, None], strict=True):
            groups = [
                Group(slots(tables, every.expand(tables.shape[0], -1)), queries)
                for tables, queries in ((own, 1), (shared, piece_tokens.shape[0]))
            ]
            new = slots(own, positions[:, None])[:, 0], slots(shared, piece_positions[None])[0]
            accesses[pool] = Access(torch.cat(new), groups)
        cache = StepCache(self.cache, accesses, every.shape[0], _offsets(all_positions))
        keywords = self.accepted(
            cache=cache, position_ids=all_positions[None], use_cache=True, logits_to_keep=wanted
        )
        with intercepted(cache.attend):
            logits = self.in_f32(torch.cat([tokens, piece_tokens])[None], **keywords).logits[0]
        return logits if "logits_to_keep" in keywords else logits[wanted]

    def encode(self, source: Tensor, stream: Tensor) -> None:
        """Fills the stream's page of cross-attention. Of the decoder, only those keys are live."""
        layer, start = self.memory[0], torch.zeros((1, 1), dtype=torch.int64)
        rows = source.shape[1] if self._pads_source else layer.page
        slots = stream * layer.page + torch.arange(rows)
        accesses = {layer.pool: Access(slots, [Group(slots[None], 1)])}
        caches = hf.EncoderDecoderCache(
            hf.DynamicCache(), StepCache(self.memory, accesses, rows, start[0, 0])
        )
        self.in_f32(source, **self.accepted(decoder_input_ids=start, cache=caches, use_cache=True))
        if self._pads_source:
            self.source_lengths.index_copy_(0, stream, torch.full((1,), rows))

    def decode(self, tokens: Tensor, slots: Tensor, streams: Tensor) -> Tensor:
        """Feeds a token for each source and beam, and returns a row of logits for each.

        `slots` has each beam's slot for each position, of which the last is the new token's. The
        beams of a source are the queries of one cross-attention, and so read its keys once.
        """
        (_, beams, length), tables = slots.shape, slots.flatten(0, 1)
        (own, cross), rows = self.paging.pools, torch.arange(self.memory[0].page)
        lengths = self.source_lengths[streams].view(-1, 1, 1, 1) if self._pads_source else None
        visible = None if lengths is None else rows < lengths
        accesses = {
            own: Access(tables[:, -1], [Group(tables, 1)]),
            cross: Access(None, [Group(streams[:, None] * len(rows) + rows, beams, visible)]),
        }
        cache = StepCache(self.cache, accesses, length, torch.full((), length - 1), is_batch=True)
        caches = hf.EncoderDecoderCache(cache, hf.DynamicCache())
        caches.cross_attention_cache = cache.filled(self.memory)
        caches.is_updated = dict.fromkeys(range(len(self.memory)), True)
        keywords = self.accepted(
            decoder_input_ids=tokens.view(-1, 1),
            decoder_attention_mask=torch.ones_like(tables, dtype=torch.bool),
            encoder_outputs=BaseModelOutput(torch.zeros(()).expand(self._encoded_shape)),
            cache=caches,
            use_cache=True,
        )
        with intercepted(cache.attend):
            return self.in_f32(**keywords).logits[:, -1]


def _offsets(positions: Tensor) -> Tensor:
    """Returns what the model must add to each row's number to get the row's position."""
    return positions - torch.arange(positions.shape[0])


def cache_layers(observed: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the layers of self-attention and of cross-attention in an output's own cache."""
    caches = [each for each in observed.values() if isinstance(each, hf.Cache)]
    if "encoder_last_hidden_state" not in observed:
        return [x for cache in caches for x in getattr(cache, "layers", [cache])], []
    both = caches[0].self_attention_cache, caches[0].cross_attention_cache
    own, cross = ([x for x in each.layers if x.keys is not None] for each in both)
    return own, cross


def window_of(layer: Any) -> int:
    """Returns the positions that a layer of the model's own cache keeps, or 0 for all."""
    return getattr(layer, "sliding_window", None) or 0
