"""The work that a GPU bundle checks and times. The two models need transformers."""

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The bundle is for another machine of this architecture.
ANY_CPU = "cortex-a72" if platform.machine() == "aarch64" else "x86-64-v3"
POSITION = 200
"""The position at which a language model's step is timed."""
# Large weights repeat so many values, which lets a zip file hold them. It is a prime, so that no
# tile's rows are alike.
_PERIOD = 251
# Each operand of an int8 layer is off by up to half of a 255th of its range.
_INT8_NOISE = 0.03


@dataclass(frozen=True)
class Random:
    shape: Sequence[int]
    dtype: torch.dtype = F32
    scale: float = 1
    bits: int | None = None
    """Makes whole numbers that codes of so many bits hold exactly."""
    repeats: bool = False

    def make(self, generator: np.random.Generator) -> Tensor:
        if not self.dtype.is_floating_point:
            return torch.from_numpy(generator.integers(1, int(self.scale), self.shape))
        if self.repeats:
            period = Random([_PERIOD], self.dtype, self.scale).make(generator)
            count = math.prod(self.shape)
            return period.repeat(count // _PERIOD + 1)[:count].view(self.shape).clone()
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
    streamed: int = 0
    """The bytes that a call must read, if memory sets its pace. The cache is then emptied first."""
    options: Mapping[str, Any] = field(default_factory=dict)
    has_dynamic_rows: bool = False
    has_schedules: bool = False
    """Whether the bundle carries other schedules too."""
    has_stock: bool = True
    scales: bool = False
    """Whether it is timed on the CPU too, with ever more threads."""

    @property
    def tolerance(self) -> float:
        """The largest error that is allowed, as a share of the result's scale."""
        if self.options.get("precision") == "int8":
            return _INT8_NOISE
        dtype = self.arguments[0].dtype
        return max(1e-4, 2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0)

    def operands(self, seed: int) -> list[Tensor]:
        generator = np.random.default_rng(seed)
        return [each.make(generator) for each in (*self.arguments, *self.weights)]


class Decoder(torch.nn.Module):
    """SmolLM2-135M's architecture. A call is one step, after the same prompt each time."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        import transformers as hf

        config = hf.LlamaConfig(
            vocab_size=49152,
            num_hidden_layers=1 if small else 30,
            hidden_size=576,
            intermediate_size=1536,
            tie_word_embeddings=True,
            num_attention_heads=9,
            num_key_value_heads=3,
        )
        self.model, self._cache = _made(hf.LlamaForCausalLM, config, BF16), None
        self.register_buffer("prompt", torch.arange(1, 1 + POSITION)[None] ** 2)

    def forward(self, token: Tensor) -> Tensor:
        self._cache = cache = self._cache or self.model(self.prompt).past_key_values
        logits = self.model(token, past_key_values=cache).logits[:, -1]
        cache.crop(-1)
        return logits


class _Encoder(torch.nn.Module):
    """all-MiniLM-L6-v2's architecture."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        import transformers as hf

        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
        config = hf.BertConfig(num_hidden_layers=1 if small else 6, **sizes)
        self.model = _made(hf.BertModel, config, F32)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, tokens > 0).last_hidden_state


def _made(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Returns a model in f32, whose matrices the given type holds exactly."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model, generator = kind(config).eval().requires_grad_(False), np.random.default_rng(0)
    model.tie_weights()
    for each in model.parameters():
        values = Random(each.shape, dtype, 0.02, repeats=True).make(generator)
        each.copy_(values if each.dim() > 1 else values + 0.5)
    return model


class _Remembering(torch.nn.Module):
    """A model with state, and with two submodules to place."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
        for seed, each in enumerate(self.parameters()):
            each.data = Random(each.shape, scale=0.1).make(np.random.default_rng(seed))
        self.register_buffer("history", torch.zeros(32, 64))

    def forward(self, x: Tensor) -> Tensor:
        self.history[8:16] = self.first(x + self.history.mean(0))
        return self.second(self.history.tanh())


def _mmt(a: Tensor, w: Tensor) -> Tensor:
    return a @ w.to(a.dtype).T


def _feed_forward(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, w, bias))


def _norm(x: Tensor, skip: Tensor, gain: Tensor) -> Tensor:
    return functional.layer_norm(x + skip, x.shape[-1:], gain)


def _convolve(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    x = functional.max_pool2d(functional.conv2d(x, first, padding=1).relu(), 2)
    return functional.conv2d(x, second, padding=1).mean((2, 3))


def _attend_to_slots(query: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Attends as a step of several streams does. A row of `slots` locates a sequence's keys."""
    seen = (each[:, slots].transpose(0, 1).to(query.dtype) for each in (keys, values))
    return functional.scaled_dot_product_attention(query, *seen, enable_gqa=True)


def cases(small: bool) -> list[Case]:
    """Returns all the cases. `small` divides the long sides by 16, for a software device."""

    def size(full: int) -> int:
        return max(64, full // 16 // 32 * 32) if small else full

    def product(name: str, shape: Sequence[int], types: Sequence[Any], **settings: Any) -> Case:
        m, n, k = shape
        is_constant = "constant" in name
        operands = [Random((m, k), types[0]), Random((n, k), types[1], repeats=is_constant)]
        return Case(
            f"{name} {m}x{n}x{k}",
            lambda: _mmt,
            operands[:1] if is_constant else operands,
            operands[1:] if is_constant else (),
            flops=2 * m * n * k,
            streamed=n * k * types[1].itemsize if m <= 16 else 0,
            # lavapipe takes minutes to load stock IREE's tiles.
            has_stock=not is_constant and not (small and m > 1),
            **settings,
        )

    def stored(name: str, bits: int) -> Case:
        n, k = size(1024), size(2048)
        x, weight = Random((1, k)), Random((n, k), scale=2.0**-bits, bits=bits)
        name, options = f"{name} weights 1x{n}x{k}", {"weights": name}
        return Case(name, lambda: _mmt, [x], [weight], streamed=n * k * bits // 8, options=options)

    def attention(name: str, dtype: torch.dtype, *shape: int, is_causal: bool = True) -> Case:
        shape = (shape[0], 2 if small else 16, size(shape[1]), shape[2])
        return Case(
            f"{name} {'x'.join(map(str, shape))}",
            lambda: partial(functional.scaled_dot_product_attention, is_causal=is_causal),
            [Random(shape, dtype)] * 3,
            flops=(2 if is_causal else 4) * math.prod(shape) * shape[2],
            has_schedules=dtype != F32,
            has_stock=dtype == F32,
        )

    side, rows, width, n, k = map(size, (4096, 512, 1024, 8640, 3200))
    cube, (many, one) = [side] * 3, (Random((1, 16, x, 64)) for x in (size(2048), 1))
    filters = [Random((32, 3, 3, 3), scale=0.2), Random((64, 32, 3, 3), scale=0.1)]
    layer = [(rows, width), (side, width), (side,)]
    return [
        product("bf16", cube, [BF16, BF16], has_schedules=True),
        product("bf16, constant weights", cube, [BF16, BF16]),
        product("f16", [width] * 3, [F16, F16], has_schedules=True),
        product("bf16, dynamic rows", (rows - 3, n, k), [BF16, BF16], has_dynamic_rows=True),
        product("bf16", (16, n, k), [BF16, BF16], has_schedules=True),
        product("f32", cube, [F32, F32], has_schedules=True),
        product("f32 by f16, dynamic rows", (rows, n, k), [F32, F16], has_dynamic_rows=True),
        product("f32 by constant f16", (rows, n, k), [F32, F16], has_schedules=True, scales=True),
        product("f32 by f16", (16, n, k), [F32, F16]),
        product("f32 by f16", (1, n, k), [F32, F16], has_schedules=True),
        product("f32 by constant f16", (1, n, k), [F32, F16], has_schedules=True, scales=True),
        stored("int8", 8),
        stored("int4", 4),
        Case(
            "bf16 linear and GELU",
            lambda: _feed_forward,
            [Random(shape, BF16, scale) for shape, scale in zip(layer, (1, 0.03, 1), strict=True)],
            flops=2 * rows * width * side,
            has_stock=not small,
        ),
        Case("add and layer norm", lambda: _norm, [*[Random((side, width))] * 2, Random((width,))]),
        Case("softmax", lambda: lambda x: x.softmax(-1), [Random((side, side), scale=3)]),
        attention("bf16 causal attention", BF16, 1, 2048, 64),
        attention("bf16 causal attention", BF16, 2, 4096, 128),
        attention("f16 attention", F16, 2, 2048, 64, is_causal=False),
        attention("f32 causal attention", F32, 1, 2048, 64),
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
            has_stock=not small,
        ),
        Case("state", _Remembering, [Random((8, 64))]),
        Case(
            "state, split", _Remembering, [Random((8, 64))], options={"place": {"second": ANY_CPU}}
        ),
        Case(
            "MiniLM, 128 tokens",
            partial(_Encoder, small),
            [Random((1, 128), torch.int64, 30000)],
            scales=True,
        ),
        Case(
            "SmolLM2, one step",
            partial(Decoder, small),
            [Random((1, 1), torch.int64, 40000)],
            scales=True,
        ),
        product(
            "bf16 as int8, constant weights", cube, [BF16, BF16], options={"precision": "int8"}
        ),
        Case(
            "attention of 8 streams to pages in f16",
            lambda: _attend_to_slots,
            [
                Random((8, 9, 1, 64)),
                *[Random((3, 8 * side, 64), F16)] * 2,
                Random((8, max(side, 1024)), torch.int64, 8 * side),
            ],
            has_stock=False,
        ),
    ]
