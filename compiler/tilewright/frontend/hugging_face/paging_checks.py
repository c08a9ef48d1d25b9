"""Makes sure at compile time that a model can run several sequences in one step."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch._export.utils import _compiling_state_context

from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.cached_model import observed_cache
from tilewright.frontend.hugging_face.paged_model import PagedModel, window_of
from tilewright_runtime import ArgumentError, CompileError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.language.paging import Paging, Piece, Pool

# The share of the logits' scale by which the rearranged model may differ from the original.
_ROUNDING = 1e-3
_PAGE = Paging.page
# A piece of so many tokens crosses from one page into the next.
_PIECE = _PAGE + 2
# The values in the page that stands for those behind a window. A model that reads it goes wrong.
_POISON = 1e4


def paged(name: str, model: Any, context: int, streams: int, kind: str | None) -> PagedModel:
    """Returns the rearranged model, once it has been seen to give the logits of the original."""
    layers = observed_cache(name, model)
    windows = sorted({x if x < context else 0 for x in map(window_of, layers)})
    try:
        # Only while it is traced does the model always make a mask.
        with torch.no_grad(), _compiling_state_context():
            _compare(model, layers, windows, context)
    except Exception as error:
        raise _refusal(name, summary(error)) from error
    return PagedModel(model, layers, Paging.of(streams, context, windows), kind)


def check_guards(name: str, signature: Signature, paging: Paging) -> None:
    """Refuses a model whose trace holds only for some of the shapes that a step can have."""
    for singles, length, blocks in product((0, 1, 3), (0, 2, _PIECE), (1, 2)):
        tables = [[0] * blocks * paging.table_step] * len(paging.pools)
        pieces = [Piece([0], 0, tables, 1)] * singles + [Piece([0] * length, 0, tables, 1)]
        try:
            if pieces := [each for each in pieces if each.tokens]:
                signature.check(paging.arguments(pieces))
        except ArgumentError as error:
            raise _refusal(name, str(error)) from error


def _compare(model: Any, layers: Sequence[Any], windows: Sequence[int], context: int) -> None:
    """Runs sequences that lie far apart, each of which is the piece in one step and else a single.

    One starts empty, one crosses each window's or chunk's end, and one nears the context's end.
    Their earlier keys and values are random, so that only a few tokens go through the model.
    """
    steps = min(2 + sum(map(bool, windows)), context - 1)
    piece = min(_PIECE, context + 1 - steps)
    count = piece + steps - 1
    ends = [0, context, *(x - 1 for x in windows if x)][:steps]
    starts = [min(x, context - count) // _PAGE * _PAGE for x in ends]
    # The sequences share the pages of their past. Then come two or more for each, and the poison.
    shared, own = max(starts) // _PAGE, -(-count // _PAGE)
    poison = shared + steps * own
    wrapper = PagedModel(model, layers, Paging([Pool(poison + 1, x) for x in windows]), None)
    random = torch.Generator().manual_seed(0)
    for layer, slots in zip(layers, wrapper.cache, strict=True):
        for seen, stored in ((layer.keys, slots.keys), (layer.values, slots.values)):
            stored.normal_(0, float(seen.float().std()), generator=random)
        slots.values[:, :, poison * _PAGE :] = _POISON

    def table(sequence: int, position: int, window: int) -> list[int]:
        pages = [*range(starts[sequence] // _PAGE), *range(own * sequence + shared, poison)[:own]]
        behind = max(position + 1 - window, 0) // _PAGE if window else 0
        return [poison] * behind + pages[behind:]

    vocabulary = model.get_input_embeddings().num_embeddings
    tokens, fed = torch.randint(vocabulary, (steps, count), generator=random), [0] * steps
    expected = [_original(wrapper, start, x) for start, x in zip(starts, tokens, strict=True)]
    for step in range(steps):
        order, pieces = sorted(range(steps), key=step.__eq__), []
        for at in order:
            new = tokens[at, fed[at] : fed[at] + (piece if at == step else 1)].tolist()
            position, fed[at] = starts[at] + fed[at], fed[at] + len(new)
            pieces.append(Piece(new, position, [table(at, position, x) for x in windows], 1))
        logits = wrapper(*map(torch.from_numpy, wrapper.paging.arguments(pieces)))
        wanted = torch.stack([expected[at][fed[at] - 1] for at in order])
        if not (logits - wanted).abs().max() <= _ROUNDING * wanted.abs().max():
            raise ValueError("they would change each other's logits")


def _original(wrapper: PagedModel, start: int, tokens: Tensor) -> Tensor:
    """Returns the logits that the model gives with a cache of its own, after the shared past."""
    cache = hf.DynamicCache(config=wrapper.model.config)
    for number, slots in enumerate(wrapper.cache if start else ()):
        cache.update(slots.keys[:, :, :start], slots.values[:, :, :start], number)
    return wrapper.in_f32(tokens[None], **wrapper.accepted(cache=cache, use_cache=True)).logits[0]


def _refusal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"hf: cannot run several sequences of {name} in one step: {reason}. Leave out streams"
    )
