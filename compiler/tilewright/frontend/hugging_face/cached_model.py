"""One module around any causal language model, whose forward it calls unchanged."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.checkpoints import not_causal
from tilewright.frontend.hugging_face.slots import Slots
from tilewright.frontend.hugging_face.widened import Widened
from tilewright_runtime import CompileError

# In a causal model, only rounding lets a later token move an earlier one's logits. This is a share
# of how far it moves its own.
_ROUNDING = 0.02


class CachedModel(Widened):
    """Computes in f32, and keeps each layer's keys and values in buffers of `context` slots."""

    def __init__(self, name: str, model: Any, context: int, kind: str | None = None) -> None:
        layers = observed_cache(name, model)
        super().__init__(model)
        self.cache = torch.nn.ModuleList(Slots(layer, context, kind) for layer in layers)
        self.context = context

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """From i64[1, T] and i64[T] to the last position's logits, f32[1, vocabulary]."""
        keywords = self.accepted(
            cache=_Cache(self.cache, positions),
            position_ids=positions[None],
            use_cache=True,
            logits_to_keep=1,
        )
        return self.in_f32(tokens, **keywords).logits[:, -1]


class _Cache(hf.Cache):
    """Slot i holds position i in every layer, so a sliding window is a matter of the mask."""

    def __init__(self, slots: Sequence[Slots], positions: torch.Tensor) -> None:
        super().__init__(layers=[])
        self._slots, self._positions = slots, positions

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._slots[layer_idx].write(self._positions, keys, values)
        return self._slots[layer_idx].read()

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._positions[0]

    def get_query_offset(self, layer_idx: int = 0) -> torch.Tensor:
        """A mask adds this to each row's number, so the positions need not be consecutive."""
        return self._positions - torch.arange(self._positions.shape[0])

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._slots[layer_idx].keys.shape[2], 0


def observed_cache(name: str, model: Any) -> list[Any]:
    """The layers of the cache that the model makes for itself, on two tokens."""
    try:
        with torch.no_grad():
            one, other = (model(torch.tensor([[1, last]]), use_cache=True) for last in (2, 3))
    except Exception as error:
        raise CompileError(f"{name} fails on a prompt of two tokens: {summary(error)}") from error
    first_moves, last_moves = (one.logits - other.logits)[0].abs().amax(-1)
    if first_moves > _ROUNDING * last_moves:
        raise not_causal(name, "a token's logits depend on later tokens")
    caches = [each for each in one.values() if isinstance(each, hf.Cache)]
    layers = [layer for cache in caches for layer in getattr(cache, "layers", [cache])]
    strange = [type(layer).__name__ for layer in layers if not _holds_keys_and_values(layer)]
    if strange or not layers:
        raise CompileError(
            f"hf: needs a cache of keys and values, and {name} keeps "
            f"{f'a {strange[0]}' if strange else 'none'}; "
            "hold its state in the buffers of a wrapper module, and pass that to tw.compile"
        )
    # Others take the cache's length for the position, and would be quietly wrong.
    if not model._can_compile_fullgraph:
        raise CompileError(
            f"hf: needs a cache of a fixed size, which transformers does not support for "
            f"{type(model).__name__}; write a wrapper module, and pass that to tw.compile"
        )
    return layers


def _holds_keys_and_values(layer: Any) -> bool:
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_plain and layer.keys is not None and layer.keys.dim() == layer.values.dim() == 4
