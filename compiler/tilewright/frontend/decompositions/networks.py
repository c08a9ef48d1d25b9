"""Layers of `torch.nn` that eager PyTorch runs as one native operator."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.frontend.decompositions.reductions import moments
from tilewright.frontend.decompositions.registry import aten, decomposes, positions, widened
from tilewright.frontend.recording import primitives
from tilewright.frontend.recording.primitives import Shape
from tilewright.frontend.recording.traced import CURRENT
from tilewright.mlir import tags

_MEAN, _MAX = 1, 2
_KEY_PADDING = 1


@decomposes(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `softmax(query @ key.mT * scale + mask) @ value`. A fully masked row gives zeros."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = widened(query) @ widened(key).mT
    scores = scores * (scores.new_full([], query.shape[-1]).rsqrt() if scale is None else scale)
    if is_causal:
        is_later = positions(key.shape[-2], 1, 2) > positions(query.shape[-2], 0, 2)
        scores = scores.masked_fill(is_later, -math.inf)
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
    elif mask is not None:
        # PyTorch's kernels add minus infinity, so a masked score of NaN or infinity gives NaN.
        isolates = tags.MASKS_ISOLATE in CURRENT.get().unit.op.attributes
        scores = scores.where(mask, -math.inf if isolates else scores + -math.inf)
    weights = F.dropout(aten._safe_softmax(scores, -1), dropout, training=dropout > 0)
    return (weights @ widened(value)).to(query.dtype)


@decomposes(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _features: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Decomposes the fast path of `nn.MultiheadAttention`, which masks wherever `mask` is not 0."""
    queries, keys, values = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True
        )
    )
    scores = widened(queries) @ widened(keys).mT * queries.shape[-1] ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_kind == _KEY_PADDING else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    mixed = (weights @ widened(values)).to(query.dtype).transpose(1, 2).flatten(2)
    shown = weights.mean(1) if average_weights else weights
    shown = shown.to(query.dtype) if need_weights else query.new_zeros(0)
    return F.linear(mixed, out_weight, out_bias), shown


@decomposes(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Tensor, features: int, heads: int, *settings: Any) -> Tensor:
    """Decomposes the fast path of `nn.TransformerEncoderLayer`."""
    into, out_of = (settings[0], settings[1]), (settings[2], settings[3])
    is_gelu, is_norm_first, eps = settings[4:7]
    first_norm, second_norm, up, down = (settings[i : i + 2] for i in range(7, 15, 2))
    mask, mask_kind = (*settings[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return multi_head_attention(
            y, y, y, features, heads, *into, *out_of, mask, need_weights=False, mask_kind=mask_kind
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (gain, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + block(_standardized(x, 1, gain, bias, eps))
        else:
            x = _standardized(x + block(x), 1, gain, bias, eps)
    return x


@decomposes(aten._softmax)
def softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return _normalized(x, dim, None, None)


@decomposes(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Computes a softmax in which a row of minus infinity gives zeros."""
    # The sum starts at a tiny number to avoid 0 / 0. Other rows sum to at least 1, and absorb it.
    x = x.to(dtype or x.dtype)
    limits = torch.finfo(widened(x).dtype)
    return _normalized(x, dim, limits.min, limits.tiny)


def _normalized(x: Tensor, dim: int, floor: float | None, first_total: float | None) -> Tensor:
    """Computes a softmax in the form that `patterns.attention` recognizes."""
    wide = widened(x)
    powers = (wide - _along(wide, [dim], "maximum", floor)).exp()
    total = _along(powers, [dim], "add", first_total).expand(x.shape)
    return primitives.pointwise("div_by_reciprocal", powers, total).to(x.dtype)


@decomposes(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    shifted = widened(x) - _along(widened(x), [dim], "maximum")
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


@decomposes(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    largest = _along(widened(x).real, dims, "maximum").nan_to_num(math.nan, 0, 0)
    result = (x - largest).exp().sum(dims, keepdim=True).log() + largest
    return (result if keepdim else result.squeeze(dims or list(range(x.dim())))).to(x.dtype)


def _along(x: Tensor, dims: list[int], combiner: str, start: float | None = None) -> Tensor:
    """Reduces along `dims` and keeps them. Unlike `amax`, it allows a dynamic size of 0."""
    axes = [axis for axis in range(x.dim()) if not dims or axis in dims or axis - x.dim() in dims]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return primitives.reduce(x, axes, combiner, start).view(kept)


@decomposes(aten.batch_norm)
def batch_norm(x: Tensor, *settings: Any) -> Tensor:
    """Normalizes without PyTorch's shortcut for an empty batch, which would guard on its size."""
    gain, bias, mean, variance, is_training, _momentum, eps, _cudnn = settings
    if is_training or mean is None:
        return aten.native_batch_norm(x, *settings[:-1])[0]
    primitives.require_equal(x.shape[1:2], mean.shape)
    scale = (widened(variance) + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    per_channel = [-1, *[1] * (x.dim() - 2)]
    y = (widened(x) - mean.view(per_channel)) * scale.view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)


@decomposes(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval_mode(x: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    # The other two results serve only the gradient, so they are empty.
    y = batch_norm(x, *settings[:4], False, *settings[4:], False)
    return y, *[x.new_zeros(0, dtype=settings[2].dtype)] * 2


@decomposes(aten.layer_norm)
def layer_norm(
    x: Tensor,
    shape: Shape,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    primitives.require_equal(x.shape[x.dim() - len(shape) :], shape)
    return _standardized(x, len(shape), gain, bias, eps)


@decomposes(aten.group_norm)
def group_norm(
    x: Tensor,
    groups: int,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    # PyTorch's decomposition would take three passes, and a gather for each parameter.
    gain, bias = (
        y if y is None else y.view(groups, -1, *[1] * (x.dim() - 2)) for y in (gain, bias)
    )
    grouped = x.view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return _standardized(grouped, x.dim() - 1, gain, bias, eps).view(x.shape)


@decomposes(aten.instance_norm)
def instance_norm(x: Tensor, *settings: Any) -> Tensor:
    # PyTorch's decomposition merges the batch with the channels, which rules out channels-last.
    gain, bias, mean, _variance, uses_own_statistics, _momentum, eps, _cudnn = settings
    if not uses_own_statistics:
        return batch_norm(x, *settings)
    if mean is not None:  # it updates the running statistics
        return aten.instance_norm.default.decompose(x, *settings)
    gain, bias = (y if y is None else y.view(-1, *[1] * (x.dim() - 2)) for y in (gain, bias))
    return _standardized(x, x.dim() - 2, gain, bias, eps)


def _standardized(
    x: Tensor, axes: int, gain: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    mean, squares = moments(widened(x), range(-axes, 0))
    y = (widened(x) - mean) * (squares / math.prod(x.shape[x.dim() - axes :]) + eps).rsqrt()
    y = y if gain is None else y * gain
    return (y if bias is None else y + bias).to(x.dtype)


@decomposes(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = torch.einsum("...i,oij,...j->...o", widened(a), widened(weight), widened(b))
    return (sums if bias is None else sums + bias).to(a.dtype)


@decomposes(aten.embedding_bag)
def embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    _scale_gradient: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Tensor | None = None,
    ends_with_total: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    # The last three results serve only the gradient, so they are empty.
    bags = offsets.shape[0] - ends_with_total
    following = aten.constant_pad_nd(offsets, [-1, 1], index.shape[0])
    starts_at_zero = (offsets == 0) | (positions(offsets.shape[0], 0, 1) > 0)
    primitives.check((offsets <= following) & starts_at_zero, "the offsets must ascend from 0")
    starts, ends, combiner = offsets[:bags], following[:bags], "maximum" if mode == _MAX else "add"
    rows = widened(aten.embedding(table, index))
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    sizes = (ends - starts).unsqueeze(1)
    if padding is not None:
        is_taken = (index != padding % table.shape[0]).unsqueeze(1)
        rows = torch.where(is_taken, rows, primitives.identity(combiner, rows.dtype))
        sizes = primitives.reduce_segments(is_taken.int(), starts, ends, "add")
    totals = primitives.reduce_segments(rows, starts, ends, combiner)
    if mode in (_MEAN, _MAX):
        totals = totals / sizes.clamp(min=1) if mode == _MEAN else totals.masked_fill(sizes == 0, 0)
    return totals.to(table.dtype), *[index.new_zeros(0)] * 3


@decomposes(aten.embedding_renorm)
def embedding_renorm(table: Tensor, index: Tensor, limit: float, p: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, p, 1, keepdim=True)
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, index.flatten().long(), True)
    return torch.where(is_used & (norms > limit), table * (limit / (norms + 1e-7)), table)
