"""Seeded random programs over tensors of random shapes and types, some with dynamic sizes.

A program is a list of steps, each a line of Python over earlier values. A step is kept if eager
PyTorch accepts it at every size that the program will be called with.
"""

import math
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = [
    *[torch.float32] * 6,
    *(torch.float64, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int64, torch.int32, torch.int8, torch.uint8),
]
SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0]

# A, B and C stand for values, D and E for axes of A, N and M for small numbers, T for a type, and
# I for valid indices along D.
EXACT = """
A + B | A - B | A * B | A + N | N - A | A * 0 | A * -M | -A | A.abs() | A.sign() | A.relu()
A // M | A % M | A % -M | A.fmod(M) | A.floor() | A.round() | A.clamp(-N, M) | A.clamp(min=B)
A.maximum(B) | A.minimum(B) | A.fmax(B) | A == B | A != B | A < B | A >= N | A.isnan() | A.isinf()
A & B | A ^ B | ~A | A << N | A >> N | A.logical_or(B) | A.to(T) | A.nan_to_num(1, 2, 3)
torch.where(A > 0, B, C) | A.masked_fill(B > 0, N) | torch.ones_like(A) | A.new_full((M,), N)
torch.arange(A.shape[D]) | A * A.shape[D] | A.transpose(D, E) | A.movedim(D, E) | A.flatten()
A.flatten(D) | A.unsqueeze(D) | A.reshape(-1, A.shape[-1]) | A.unsqueeze(D).repeat_interleave(M, D)
A.expand(M, *A.shape) | A.repeat(*[1] * (A.dim() - 1), M) | A.flip(D) | A.roll(N, D)
A.movedim(D, 0)[N:] | A[..., :-M] | A[..., ::M] | A[:M] | A.select(D, -1) | A.narrow(D, 0, N)
A.unfold(D, M, 2) | A.diagonal(N - 1, D, E) | A.tril(N - 1) | A.chunk(2, D)[0]
torch.cat([A, B], D) | torch.cat([A, A], D) | torch.stack([A, B], D) | F.pad(A, (N, M), value=1)
F.pad(A, (N, -1)) | F.pad(A, (1, N), mode="reflect") | F.pad(A, (N, M, 1, 0), mode="replicate")
A.sum(D) | A.sum() | A.sum((D, E), keepdim=True) | A.amax(D) | A.amin(D, True) | A.max()
A.argmax(D) | A.min(D).indices | A.any(D) | A.all() | A.count_nonzero(D) | A.cumsum(D)
A.cummax(D).indices | A.sort(D).values | A.argsort(dim=D, stable=True, descending=True)
A.topk(1, D).values | A.median(D).values | A.index_select(D, I) | A.movedim(D, 0)[I - A.shape[D]]
A.gather(D, A.argsort(dim=D, stable=True)) | A.index_fill(D, I, N) | A[A > 0] | A.nonzero()
A.index_add(D, I, A.index_select(D, I)) | A.scatter(D, A.argmax(D, True), N)
A.slice_scatter(A.narrow(D, 0, 1) * 2, D, 0, 1) | written(A, D, B) | A @ B | A @ A.mT | A.mT @ A
F.max_pool1d(A, M, padding=M // 2) | F.max_pool2d(A, 2, 1, return_indices=True)[1]
F.adaptive_max_pool1d(A, M) | F.interpolate(A, scale_factor=2) | F.conv1d(A, A[:M, :, :2], stride=M)
F.conv_transpose1d(A, A.transpose(0, 1)[:, :2, :3], stride=M) | branch(A, B)
"""
# These round, so their results only go to steps that are continuous.
ROUNDED = """
A / (B.abs() + 1) | A.clamp(-9, 9).exp() | (A.abs() + 1).log() | A.tanh() | A.sigmoid() | A.atan()
(A.abs() + 1).sqrt() | (A.abs() + 1).rsqrt() | A.erf() | A.clamp(-9, 9).sin() | F.gelu(A)
F.silu(A) | A.norm(dim=D)
A.mean(D) | A.var(D, correction=0) | A.softmax(D) | A.log_softmax(D) | A.logsumexp(D)
F.layer_norm(A, A.shape[-1:], eps=0.1) | F.avg_pool1d(A, M, ceil_mode=True)
F.adaptive_avg_pool1d(A, M) | F.interpolate(A, scale_factor=1.5, mode="linear")
"""
CONTINUOUS = """
A + B | A * 0.5 | A.relu() | A.maximum(B) | A.transpose(D, E) | A.flatten(D) | A[..., ::M]
A.amax(D) | A.sum(D) | torch.cat([A, A], D) | A.flip(D)
"""
EXACT, ROUNDED, CONTINUOUS = (
    re.split(r" \| |\n", each.strip()) for each in (EXACT, ROUNDED, CONTINUOUS)
)


def written(x, axis, value):
    copy = x.clone()
    copy.narrow(axis, 0, 1).copy_(value.flatten()[0].to(x.dtype))
    copy.transpose(axis, -1)[..., -1] *= 2
    copy[1:] = copy[:-1] + 1
    return copy


def branch(x, y):
    x = x.contiguous()
    return torch.cond((y > 0).sum() % 2 == 0, lambda t: t + t, lambda t: t * t, (x,))


SCOPE = {"torch": torch, "F": F, "written": written, "branch": branch}


@dataclass
class RandomProgram:
    source: str
    calls: list
    """Argument tuples. The first is the example."""
    dynamic_shapes: tuple

    @property
    def function(self):
        scope = dict(SCOPE)
        exec(compile(self.source, "<string>", "exec"), scope)
        return scope["program"]


def generate(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    # Few distinct sizes, so that values often fit together. The first two may be dynamic.
    sizes = [rng.randint(4, 9), rng.randint(10, 12), *rng.choices(SIZES, k=2)]
    dynamic = rng.choice([[], [], [0], [0], [0, 1]])
    shapes = [rng.choices(range(4), k=rng.choice([0, 1, 2, 2, 3, 3, 3, 4])) for _ in range(3)]
    shapes[1] = rng.choice([shapes[1], shapes[0], shapes[0][-1:]])
    dtypes = [rng.choice(DTYPES)] * 2 + [rng.choice(DTYPES)]
    variants = [sizes] + [
        [rng.choice(choices) if at in dynamic else size for at, size in enumerate(sizes)]
        for choices in ([3, 6, 13, 19], [0, 1, 1, 2])
    ]
    calls = [
        tuple(_values(rng, [each[at] for at in s], t) for s, t in zip(shapes, dtypes, strict=True))
        for each in variants
    ]
    names, rounded, lines = ["v0", "v1", "v2"], set(), []
    scopes = [SCOPE | dict(zip(names, call, strict=True)) for call in calls]
    for _ in range(rng.randint(10, 40)):
        template = rng.choice(rng.choice([EXACT, EXACT, EXACT, ROUNDED]))
        operands = [rng.choice(names[-4:]), rng.choice(names), rng.choice(names)]
        used = [name for letter, name in zip("ABC", operands, strict=True) if letter in template]
        if rounded & set(used):
            template = rng.choice(CONTINUOUS)
            used = operands[: 1 + ("B" in template)]
        line = _fill(rng, template, operands, scopes[0][operands[0]].dim())
        if (values := _evaluate(line, scopes)) is None:
            continue
        name, is_rounded = f"v{len(names)}", template in ROUNDED or bool(rounded & set(used))
        if any(scopes[0][each].dtype != values[0].dtype for each in rounded.intersection(used)):
            continue  # an f32's rounding would count as an f64's error
        if not all(_is_tame(each, is_rounded) for each in values):
            continue
        rounded |= {name} if is_rounded else set()
        for scope, value in zip(scopes, values, strict=True):
            scope[name] = value
        names.append(name)
        lines.append(f"    {name} = {line}")
    results = ", ".join(dict.fromkeys([*names[-2:], *rng.choices(names, k=2)]))
    source = "\n".join(["def program(v0, v1, v2):", *lines, f"    return {results},"])
    auto = torch.export.Dim.AUTO
    dims = tuple({axis: auto for axis, at in enumerate(s) if at in dynamic} for s in shapes)
    return RandomProgram(source, calls, dims)


def _values(rng, shape, dtype):
    """Quarters, whose sums and products are exact, so that comparing them gives one answer."""
    values = torch.randint(-12, 13, shape)
    if not dtype.is_floating_point:
        return values > 0 if dtype == torch.bool else values.to(dtype)
    values = (values / 4).to(dtype)
    if values.numel() and rng.random() < 0.3:
        for special in rng.choices(SPECIAL, k=3):
            values.view(-1)[rng.randrange(values.numel())] = special
    return values


def _fill(rng, template, operands, rank):
    first, second = (rng.randrange(-rank, rank) if rank else 0 for _ in "DE")
    words = dict(zip("ABC", operands, strict=True)) | {"D": first, "E": second}
    words |= {"N": rng.randint(0, 3), "M": rng.randint(1, 3), "T": rng.choice(DTYPES)}
    words["I"] = f"(torch.arange(4) * 3 % {operands[0]}.shape[{first}])"
    return re.sub(r"\b[A-EIMNT]\b", lambda word: str(words[word[0]]), template)


def _evaluate(line, scopes):
    # Only casts that C defines: a float must fit the integer that it becomes.
    if cast := re.fullmatch(r"(\w+)\.to\(torch\.u?int\d+\)", line):
        sources = [scope[cast[1]] for scope in scopes]
        if any(x.is_floating_point() and not ((x >= 0) & (x < 128)).all() for x in sources):
            return None
    try:
        return [eval(line, scope) for scope in scopes]
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
        return None


def _is_tame(value, is_rounded):
    """Small, and so far from using up its precision that no order of summing can round it."""
    if value.numel() > 50_000 or value.dim() > 5:
        return False
    if is_rounded or not value.is_floating_point():
        return not is_rounded or value.dtype in (torch.float32, torch.float64)
    finite = value.double().nan_to_num(0, 0, 0)
    unit, limit = (4, 16) if value.itemsize == 2 else (256, 1024)
    return bool((finite.abs() <= limit).all() and (finite * unit == (finite * unit).round()).all())
