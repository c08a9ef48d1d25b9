"""Makes sure at compile time, in eager PyTorch, that a model still works inside `Decoder`."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch._export.utils import _compiling_state_context
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.checkpoints import not_causal
from tilewright.frontend.hugging_face.decoder import Decoder, cache_layers, window_of
from tilewright.frontend.hugging_face.widened import Widened
from tilewright_runtime import ArgumentError, CompileError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.language.paging import Paging, Piece, Pool

# The share of the logits' scale by which the rearranged model may differ from the original.
_ROUNDING = 1e-3
# In a causal model, only rounding lets a later token move an earlier one's logits. This is a share
# of how far it moves its own.
_LEAK = 0.02
_PAGE = Paging.page
# A prefill chunk of so many tokens crosses from one page into the next.
_CHUNK = _PAGE + 2
# The values in the page that stands for those behind a window. A model that reads it goes wrong.
_POISON = 1e4


def observe_causal(name: str, model: Any) -> Any:
    """Returns the model's output on two tokens, or refuses a model whose cache we cannot keep."""
    try:
        with torch.no_grad():
            one, other = (model(torch.tensor([[1, last]]), use_cache=True) for last in (2, 3))
    except Exception as error:
        raise CompileError(f"{name} fails on a prompt of two tokens: {summary(error)}") from error
    first_moves, last_moves = (one.logits - other.logits)[0].abs().amax(-1)
    if first_moves > _LEAK * last_moves:
        raise not_causal(name, "a token's logits depend on later tokens")
    layers, _ = cache_layers(one)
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
    return one


def _holds_keys_and_values(layer: Any) -> bool:
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_plain and layer.keys is not None and layer.keys.dim() == layer.values.dim() == 4


def observe_encoder_decoder(name: str, model: Any, source: Tensor) -> Any:
    """Returns the model's output for this source, once `Decoder` has been seen to agree with it.

    Two beams take their slots in reverse, and the source lies in the second stream.
    """
    tokens, stream = torch.tensor([[1, 2, 3], [1, 3, 2]]), torch.tensor([1])
    slots = torch.arange(6).flip(0).view(1, 2, 3)
    try:
        with torch.no_grad():
            observed = Widened(model).in_f32(source, decoder_input_ids=tokens[1:], use_cache=True)
            rows = observed.encoder_last_hidden_state.shape[1] + (source.dim() == 2)
            decoder = Decoder(model, observed, Paging.with_sources(2, 3), None, rows)
            decoder.encode(source, stream)
            for at in range(3):
                logits = decoder.decode(tokens[None, :, at], slots[:, :, : at + 1], stream)
        if not _agree(logits[1:], observed.logits[:, -1]):
            raise ValueError("it gives other logits with a cache of a fixed size")
    except Exception as error:
        raise CompileError(
            f"hf: cannot run the decoder of {name} a step at a time: {summary(error)}. Write entry "
            "points for it, and pass those to tw.compile"
        ) from error
    return observed


def check_paging(name: str, model: Any, observed: Any, context: int) -> list[int]:
    """Returns the layers' windows, once a paged cache has been seen to give the model's logits."""
    windows = sorted({x if x < context else 0 for x in map(window_of, cache_layers(observed)[0])})
    try:
        # Only while it is traced does the model always make a mask.
        with torch.no_grad(), _compiling_state_context():
            _compare(model, observed, windows, context)
    except Exception as error:
        raise _refusal(name, summary(error)) from error
    return windows


def check_guards(name: str, signature: Signature, paging: Paging) -> None:
    """Refuses a model whose trace holds only for some of the shapes that a step can have."""
    for decoding, length, blocks in product((0, 1, 3), (0, 2, _CHUNK), (1, 2)):
        tables = [[0] * blocks * paging.table_step] * len(paging.pools)
        pieces = [Piece([0], 0, tables, 1)] * decoding + [Piece([0] * length, 0, tables, 1)]
        try:
            if pieces := [each for each in pieces if each.tokens]:
                signature.check(paging.arguments(pieces))
        except ArgumentError as error:
            raise _refusal(name, str(error)) from error


def _compare(model: Any, observed: Any, windows: Sequence[int], context: int) -> None:
    """Runs sequences that lie far apart, each with a prefill chunk in one of the steps.

    One starts empty, one crosses each window's or chunk's end, and one nears the context's end.
    Their earlier keys and values are random, so that only a few tokens go through the model.
    """
    steps = min(2 + sum(map(bool, windows)), context - 1)
    chunk = min(_CHUNK, context + 1 - steps)
    count = chunk + steps - 1
    ends = [0, context, *(x - 1 for x in windows if x)][:steps]
    starts = [min(x, context - count) // _PAGE * _PAGE for x in ends]
    # The sequences share the pages of their past. Then come two or more for each, and the poison.
    shared, own = max(starts) // _PAGE, -(-count // _PAGE)
    poison = shared + steps * own
    wrapper = Decoder(model, observed, Paging([Pool(poison + 1, x) for x in windows]), None)
    random = torch.Generator().manual_seed(0)
    for layer, slots in zip(cache_layers(observed)[0], wrapper.cache, strict=True):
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
            new = tokens[at, fed[at] : fed[at] + (chunk if at == step else 1)].tolist()
            position, fed[at] = starts[at] + fed[at], fed[at] + len(new)
            pieces.append(Piece(new, position, [table(at, position, x) for x in windows], 1))
        logits = wrapper.paged(*map(torch.from_numpy, wrapper.paging.arguments(pieces)))
        wanted = torch.stack([expected[at][fed[at] - 1] for at in order])
        if not _agree(logits, wanted):
            raise ValueError("they would change each other's logits")


def _original(wrapper: Decoder, start: int, tokens: Tensor) -> Tensor:
    """Returns the logits that the model gives with a cache of its own, after the shared past."""
    cache = hf.DynamicCache(config=wrapper.model.config)
    for number, slots in enumerate(wrapper.cache if start else ()):
        cache.update(slots.keys[:, :, :start], slots.values[:, :, :start], number)
    return wrapper.in_f32(tokens[None], **wrapper.accepted(cache=cache, use_cache=True)).logits[0]


def _agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).abs().max() <= _ROUNDING * expected.abs().max())


def _refusal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"hf: cannot run several sequences of {name} in one step: {reason}. Leave out streams"
    )
