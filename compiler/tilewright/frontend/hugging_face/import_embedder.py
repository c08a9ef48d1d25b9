"""Imports a sentence-transformers checkpoint as a unit with all that `embed` needs.

A call takes several texts end to end. How to keep them apart is found by trying each way on the
model, and a model for which none works gets one text in each call.
"""

import contextlib
from enum import Enum, auto
from itertools import product
from typing import Any

import msgspec
import torch
from torch import Tensor

from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.entries import Entry
from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.attention import Attention, intercepted, narrowed
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright.frontend.hugging_face.sentence_modules import Head
from tilewright.frontend.hugging_face.sentence_settings import read_sentence_settings
from tilewright.frontend.hugging_face.widened import Widened
from tilewright.frontend.hugging_face.wrappers import import_wrapped
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.tasks.common import TOKENIZER
from tilewright_runtime.tasks.embed import EMBEDDING, Description, pack

# So many rows multiply at full speed, while their activations still fit the L2 cache.
_PACK = 256
# For a model that states no limit.
_USUAL_LIMIT, _NO_LIMIT = 512, 10**6
_ROUNDING = 1e-4
_NAMES = {(0, 0): "count", (1, 0): "count", (2, 0): "texts", (3, 0): "texts"}


class _Apart(Enum):
    """How the texts of one call are kept from seeing each other."""

    BY_ATTENTION = auto()
    """The model's own masks stay, be they causal or windows, and are narrowed."""
    BY_MASK = auto()
    """The model computes its attention itself, and gets a mask of four dimensions."""
    NOT = auto()


class _Packed(Widened):
    def __init__(self, model: Any, head: Head, apart: _Apart, padding: int | None = None) -> None:
        """Takes `padding` if the model counts positions from after that id, and skips it."""
        super().__init__(model)
        self.head, self.apart, self._padding = head, apart, padding

    def forward(self, tokens: Tensor, positions: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
        """Returns a vector for each text. Positions count from the start of each token's text."""
        return self.head(self.hidden(tokens, positions), positions, firsts, ends)

    def hidden(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.apart is _Apart.NOT:
            return self.in_f32(tokens[None], **self.accepted(use_cache=False))[0][0]
        rows = torch.arange(tokens.shape[0])
        starts = rows - positions
        visible = (starts[:, None] == starts)[None, None]
        if self._padding is not None:
            is_counted = tokens != self._padding
            earlier = visible[0, 0] & (rows <= rows[:, None]) & is_counted
            positions = earlier.sum(1) * is_counted + self._padding
        keywords = self.accepted(
            position_ids=positions[None],
            token_type_ids=torch.zeros_like(tokens)[None],
            use_cache=False,
        )
        if self.apart is _Apart.BY_MASK:
            mask = torch.zeros(()).where(visible, -torch.inf)
            return self.in_f32(tokens[None], attention_mask=mask, **keywords)[0][0]

        def attend(
            own: Attention,
            module: Any,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attention_mask: Tensor | None,
            **options: Any,
        ) -> Any:
            stated = options.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if stated is None else stated
            seen = (
                visible & (rows <= rows[:, None])
                if is_causal and attention_mask is None
                else visible
            )
            return own(module, query, key, value, narrowed(attention_mask, seen), **options)

        # With a mask of its own, the model does not look for texts in the positions.
        with intercepted(attend):
            every = torch.ones_like(tokens, dtype=torch.bool)[None]
            return self.in_f32(tokens[None], attention_mask=every, **keywords)[0][0]


def import_embedder(checkpoint: Checkpoint, caching: Caching) -> Unit:
    context = caching.context_alone(checkpoint.name)
    name, settings = checkpoint.name, read_sentence_settings(checkpoint.name)
    head, limit = Head(name, settings.dimensions), _limit(checkpoint, settings.limit, context)
    packed = _packed(name, checkpoint.load(), head, limit)
    size = 0 if packed.apart is _Apart.NOT else _PACK
    count, texts = (torch.export.Dim(x, min=1, max=max(limit, _PACK)) for x in ("count", "texts"))
    count = count if size else torch.export.Dim("count", min=1, max=limit)
    examples = [torch.from_numpy(each).clone() for each in pack([[3, 4], [5]])]
    entry = Entry(packed, examples, None, ({0: count}, {0: count}, {0: texts}, {0: texts}))
    description = Description(
        limit,
        size,
        settings.prompt,
        head.pools_prompt,
        settings.keeps_end,
        settings.splits_special_tokens,
        settings.chat,
    )
    tokenizer = settings.tokenizer.to_str().encode()
    files = {EMBEDDING: msgspec.json.encode(description), TOKENIZER: tokenizer}
    return import_wrapped(name, {ENTRY: entry}, {ENTRY: _NAMES}, files)


def _limit(checkpoint: Checkpoint, stated: int, context: int | None) -> int:
    positions = getattr(checkpoint.config, "max_position_embeddings", None) or _NO_LIMIT
    own = min(stated, positions if positions > 0 else _NO_LIMIT)
    if context is None:
        return own if own < _NO_LIMIT else _USUAL_LIMIT
    if not isinstance(context, int) or not 4 <= context <= positions:
        raise UsageError(f"context must be from 4 to {positions} tokens, got {context!r}")
    return context


def _packed(name: str, model: Any, head: Head, limit: int) -> _Packed:
    """Returns the first way of packing that gives each text the values that it has alone."""
    alone, vocabulary = _Packed(model, head, _Apart.NOT), model.config.vocab_size
    lengths = [min(limit, _PACK // 2), 3, min(limit, _PACK // 2 - 3)]
    generator = torch.Generator().manual_seed(0)
    # The special tokens mostly come first or last.
    texts = [
        torch.randint(vocabulary // 4, vocabulary // 2, (x,), generator=generator) for x in lengths
    ]
    texts[0][1] = padding = getattr(model.config, "pad_token_id", None) or 0
    tokens, positions, *_ = map(torch.from_numpy, pack([each.tolist() for each in texts]))
    with torch.no_grad():
        try:
            expected = torch.cat([alone.hidden(each, positions) for each in texts])
        except Exception as error:
            raise CompileError(f"{name} fails on a text: {summary(error)}") from error
        for apart, counting in product((_Apart.BY_ATTENTION, _Apart.BY_MASK), (None, padding)):
            way = _Packed(model, head, apart, counting)
            with contextlib.suppress(Exception):
                error_size = (way.hidden(tokens, positions) - expected).abs().max()
                if error_size <= _ROUNDING * expected.abs().max():
                    return way
    return alone
