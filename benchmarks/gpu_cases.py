"""The work that a GPU bundle checks and times. It needs numpy and PyTorch only."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
_SAMPLES = 1024
# The bundle is for another machine of this architecture.
_ANY_CPU = "cortex-a72" if platform.machine() == "aarch64" else "x86-64-v3"


@dataclass(frozen=True)
class Random:
    shape: Sequence[int]
    dtype: torch.dtype = F32
    scale: float = 1
    bits: int | None = None
    """Makes whole numbers that codes of so many bits hold exactly."""

    def make(self, generator: np.random.Generator) -> Tensor:
        if self.bits is None:
            values = generator.standard_normal(self.shape, np.float32)
        else:
            lowest = -(1 << self.bits - 1)
            values = generator.integers(lowest, -lowest, self.shape).astype(np.float32)
            values[..., ::32] = lowest
        return torch.from_numpy(values * np.float32(self.scale)).to(self.dtype)


@dataclass(frozen=True)
class Case:
    name: str
    make_model: Callable[[], Callable[..., Tensor]]
    arguments: Sequence[Random]
    weights: Sequence[Random] = ()
    """Further arguments, which are constants in our program."""
    flops: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    has_dynamic_rows: bool = False
    tolerance: float = 1e-4
    """Of the result's scale."""
    is_tiled: bool = False
    """Whether it has a product of many rows. lavapipe takes minutes to load stock IREE's."""

    def operands(self, seed: int) -> list[Tensor]:
        generator = np.random.default_rng(seed)
        return [each.make(generator) for each in (*self.arguments, *self.weights)]


def sampled(result: Tensor) -> np.ndarray:
    """The elements that a bundle stores, spread over the whole result."""
    values = result.double().cpu().reshape(-1).numpy()
    return values[np.linspace(0, len(values) - 1, min(len(values), _SAMPLES)).astype(int)]


def exact(case: Case, operands: Sequence[Tensor], device: str) -> list[Tensor]:
    """The results of two calls, in float64."""
    model = case.make_model()
    if isinstance(model, torch.nn.Module):
        model.to(device, torch.float64)
    wide = [each.to(device, torch.float64) for each in operands]
    with torch.no_grad():
        return [model(*wide).clone() for _ in range(2)]


def _mmt(a: Tensor, w: Tensor) -> Tensor:
    return a @ w.to(a.dtype).T


def _feed_forward(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, w, bias))


def _norm(x: Tensor, skip: Tensor, gain: Tensor) -> Tensor:
    return functional.layer_norm(x + skip, x.shape[-1:], gain)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _convolve(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    x = functional.max_pool2d(functional.conv2d(x, first, padding=1).relu(), 2)
    return functional.conv2d(x, second, padding=1).mean((2, 3))


class _Remembering(torch.nn.Module):
    """Has state, and two submodules to place."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
        for seed, each in enumerate(self.parameters()):
            each.data = Random(each.shape, scale=0.1).make(np.random.default_rng(seed))
        self.register_buffer("history", torch.zeros(32, 64))

    def forward(self, x: Tensor) -> Tensor:
        self.history[8:16] = self.first(x + self.history.mean(0))
        return self.second(self.history.tanh())


def cases(small: bool) -> list[Case]:
    """`small` divides the long sides by 16, for a device that is software."""

    def size(full: int) -> int:
        return max(64, full // 16 // 32 * 32) if small else full

    def product(name: str, m: int, n: int, k: int, types: Sequence[Any], **settings: Any) -> Case:
        operands = [Random((m, k), types[0]), Random((n, k), types[1])]
        tolerance = max(1e-4, 2 * torch.finfo(types[0]).eps)
        return Case(
            f"{name} {m}x{n}x{k}",
            lambda: _mmt,
            operands,
            (),
            2 * m * n * k,
            tolerance=tolerance,
            is_tiled=m > 1,
            **settings,
        )

    def stored(name: str, bits: int, **options: Any) -> Case:
        n, k = size(1024), size(2048)
        x, weight = Random((1, k)), Random((n, k), scale=2.0**-bits, bits=bits)
        return Case(f"{name} weights 1x{n}x{k}", lambda: _mmt, [x], [weight], 2 * n * k, options)

    side, rows, width, heads = size(4096), size(512), size(1024), 2 if small else 16
    n, k, length = size(8640), size(3200), size(2048)
    many, one = (Random((1, heads, count, 64)) for count in (length, 1))
    filters = [Random((32, 3, 3, 3), scale=0.2), Random((64, 32, 3, 3), scale=0.1)]
    return [
        product("f32 by f16", rows, n, k, [F32, F16], has_dynamic_rows=True),
        product("f32 by f16", 16, n, k, [F32, F16]),
        product("f32 by f16", 1, n, k, [F32, F16]),
        product("f32", side, side, side, [F32, F32]),
        product("f16", side, side, side, [F16, F16]),
        product("bf16, dynamic rows", rows - 3, n, k, [BF16, BF16], has_dynamic_rows=True),
        stored("bf16", 8),
        stored("int8", 8, weights="int8"),
        stored("int4", 4, weights="int4"),
        Case(
            "linear and GELU",
            lambda: _feed_forward,
            [Random((rows, width)), Random((side, width), scale=0.03), Random((side,))],
            flops=2 * rows * width * side,
            is_tiled=True,
        ),
        Case("add and layer norm", lambda: _norm, [*[Random((side, width))] * 2, Random((width,))]),
        Case("softmax", lambda: lambda x: x.softmax(-1), [Random((side, side), scale=3)]),
        Case("causal attention", lambda: _causal, [many] * 3, flops=2 * heads * length**2 * 64),
        Case(
            "attention of one query",
            lambda: functional.scaled_dot_product_attention,
            [one, many, many],
        ),
        Case(
            "convolutions",
            lambda: _convolve,
            [Random((2, 3, *[24 if small else 224] * 2))],
            filters,
            is_tiled=True,
        ),
        Case("state", _Remembering, [Random((8, 64))]),
        Case(
            "state, split", _Remembering, [Random((8, 64))], options={"place": {"second": _ANY_CPU}}
        ),
    ]
