"""Two entry points around any encoder-decoder: one runs the encoder, and one takes a step.

The model sees the beams as a batch. Its attention is then rearranged so that they are the queries
of a single sequence: they read one copy of the encoder's keys, and of the tokens that they share.
"""

from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_outputs import BaseModelOutput

from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.attention import Intercepted, narrowed
from tilewright.frontend.hugging_face.slots import Slots
from tilewright.frontend.hugging_face.widened import Widened
from tilewright_runtime import CompileError

# Of the logits' scale, for the check that the rearranged model is still the same.
_ROUNDING = 1e-3


class EncoderDecoder(Widened):
    def __init__(self, model: Any, observed: Any, context: int, slots: int, sources: int) -> None:
        """`observed` is the model's own output. The encoder gives `sources` rows at most."""
        super().__init__(model)
        caches = next(x for x in observed.values() if isinstance(x, hf.EncoderDecoderCache))
        own, cross = caches.self_attention_cache.layers, caches.cross_attention_cache.layers
        self.cache = torch.nn.ModuleList(Slots(x, slots) for x in own if x.keys is not None)
        self.memory = torch.nn.ModuleList(Slots(x, sources) for x in cross if x.keys is not None)
        self.register_buffer("source_length", torch.zeros((), dtype=torch.int64))
        self.context, self._has_tokens = context, model.main_input_name == "input_ids"
        self._encoded_shape = sources, observed.encoder_last_hidden_state.shape[-1]

    def encode(self, source: Tensor) -> None:
        """The decoder runs only to compute its keys and values of the source."""
        caches = hf.EncoderDecoderCache(hf.DynamicCache(), _Filling(self.memory))
        start = torch.zeros((1, 1), dtype=torch.int64)
        self.in_f32(source, **self.accepted(decoder_input_ids=start, cache=caches, use_cache=True))
        if self._has_tokens:
            self.source_length.copy_(torch.full((), source.shape[1]))

    def decode(self, tokens: Tensor, slots: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        """From a token for each beam to the beams' logits.

        The tokens go to these slots. `positions` has that of each slot that is in use, and
        `visible` the slots that each beam sees.
        """
        own = _Tree(self.cache, self.context, slots, positions, visible)
        cross = _Filled(self.memory, self.source_length if self._has_tokens else None)
        caches = hf.EncoderDecoderCache(own, hf.DynamicCache())
        caches.cross_attention_cache = cross
        caches.is_updated = dict.fromkeys(range(len(self.memory)), True)
        unread = torch.zeros(()).expand(1, *self._encoded_shape)
        keywords = self.accepted(
            decoder_input_ids=tokens[:, None],
            decoder_attention_mask=torch.ones((tokens.shape[0], self.context), dtype=torch.bool),
            encoder_outputs=BaseModelOutput(unread),
            cache=caches,
            use_cache=True,
        )

        def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            mask, _ = options.pop("attn_mask", None), options.pop("is_causal", None)
            key, value, mask = (
                own.seen(mask) if key is own.stand_in else cross.seen(key, value, mask)
            )
            mask = None if mask is None else mask.transpose(0, 2)
            rows = scaled_dot_product_attention(query.transpose(0, 2), key, value, mask, **options)
            return rows.transpose(0, 2)

        with Intercepted(attend):
            return self.in_f32(**keywords).logits[:, -1]


class _Filling(hf.Cache):
    def __init__(self, memory: torch.nn.ModuleList) -> None:
        super().__init__(layers=[])
        self._memory = memory

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        self._memory[layer].write(torch.arange(keys.shape[2]), keys, values)
        return keys, values


class _Filled(hf.Cache):
    def __init__(self, memory: torch.nn.ModuleList, length: Tensor | None) -> None:
        super().__init__(layers=list(memory))
        slots = torch.arange(memory[0].keys.shape[2]).view(1, 1, 1, -1)
        self._visible = None if length is None else slots < length

    def seen(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        if not any(keys is each.keys for each in self.layers):
            raise ValueError(
                "its attention changes the keys after it has taken them from the cache"
            )
        return keys, values, mask if self._visible is None else narrowed(mask, self._visible)


class _Tree(hf.Cache):
    """The model takes it for a cache with a slot for each position, and computes its masks so."""

    def __init__(
        self, layers: Any, context: int, slots: Tensor, positions: Tensor, visible: Tensor
    ) -> None:
        super().__init__(layers=[])
        self._layers, self._context, self._slots = layers, context, slots
        self._positions, self._visible = positions, visible[:, None, None]
        self._position = positions[slots[:1]][0]
        self.stand_in: Tensor | None = None
        """For the keys of the layer that is running."""

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        self._current = self._layers[layer]
        self._current.write(self._slots, keys.transpose(0, 2), values.transpose(0, 2))
        self.stand_in = keys.expand(-1, -1, self._context, -1)
        return self.stand_in, values.expand(-1, -1, self._context, -1)

    def seen(self, mask: Tensor | None) -> tuple[Any, ...]:
        """The slots in use, and the model's mask of positions as one of those."""
        used, current = self._positions.shape[0], self._current
        mask = None if mask is None else mask.index_select(3, self._positions)
        return current.keys[:, :, :used], current.values[:, :, :used], narrowed(mask, self._visible)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._position

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._context, 0


def observe(name: str, model: Any, source: Tensor) -> Any:
    """The model's own output for this source, once the wrapper has been seen to agree with it."""
    tokens, step = torch.tensor([[1, 2, 3]]), torch.tensor([0])
    try:
        with torch.no_grad():
            observed = Widened(model).in_f32(source, decoder_input_ids=tokens, use_cache=True)
            rows = observed.encoder_last_hidden_state.shape[1]
            wrapper = EncoderDecoder(model, observed, 4, 4, rows + (source.dim() == 2))
            wrapper.encode(source)
            # The slots are taken in reverse.
            positions = torch.arange(2, -1, -1)
            for at in range(3):
                logits = wrapper.decode(
                    tokens[:, at], step + 2 - at, positions, positions[None] <= at
                )
    except Exception as error:
        raise _refusal(name, summary(error)) from error
    expected = observed.logits[:, -1]
    if not (logits - expected).abs().max() <= _ROUNDING * expected.abs().max():
        raise _refusal(name, "it gives other logits with a cache of a fixed size")
    return observed


def _refusal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"hf: cannot run the decoder of {name} a step at a time: {reason}. Write entry points for "
        "it, and pass those to tw.compile"
    )
