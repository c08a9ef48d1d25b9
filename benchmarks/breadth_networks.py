"""Networks of kinds that no other section times, with random weights."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn, randn

import zoo
from breadth_cases import Call, Case, collector

_cases: dict[str, Case] = {}
NETWORKS: Mapping[str, Case] = _cases
case = collector(_cases)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Level(nn.Module):
    """One level of a U-Net, around the levels below it."""

    def __init__(self, before: nn.Module, below: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.before, self.below, self.after = before, below, after

    def forward(self, x: Tensor) -> Tensor:
        skip = self.before(x)
        return self.after(torch.cat([skip, self.below(skip)], 1))


class Logits(nn.Module):
    def __init__(self, family: str) -> None:
        super().__init__()
        config = hf.AutoConfig.for_model(family, num_labels=1000)
        self.model = hf.AutoModelForImageClassification.from_config(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def ready(module: nn.Module, x: Tensor) -> Call:
    batch = zoo.Inputs((torch.cat([x, randn(x.shape)]),))
    return zoo.randomize(module.eval(), batch).requires_grad_(False), (x,)


def u_net(rank: int, widths: list[int], norm: Callable[[int], nn.Module]) -> nn.Module:
    """`widths` starts with the channels of the input."""
    conv, up, pool = (getattr(nn, f"{x}{rank}d") for x in ("Conv", "ConvTranspose", "MaxPool"))

    def block(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(
            *(conv(inputs, width, 3, padding=1), norm(width), nn.ReLU()),
            *(conv(width, width, 3, padding=1), norm(width), nn.ReLU()),
        )

    inputs, width, *deeper = widths
    if not deeper:
        return block(inputs, width)
    below = nn.Sequential(pool(2), u_net(rank, widths[1:], norm), up(deeper[0], width, 2, 2))
    return Level(block(inputs, width), below, block(2 * width, width))


@case(24, 64)
def u_net_3d(n: int) -> Call:
    body = u_net(3, [1, 16, 32, 64], nn.BatchNorm3d)
    return ready(nn.Sequential(body, nn.Conv3d(16, 3, 1)), randn(1, 1, n, n, n))


@case(64, 256)
def u_net_with_group_norm(n: int) -> Call:
    body = u_net(2, [3, 32, 64, 128], lambda width: nn.GroupNorm(8, width))
    return ready(nn.Sequential(body, nn.Conv2d(32, 2, 1)), randn(1, 3, n, n))


@case(20, 200)
def vocoder(n: int) -> Call:
    def residual(width: int, gap: int) -> nn.Module:
        return Residual(nn.LeakyReLU(0.1), nn.Conv1d(width, width, 3, padding=gap, dilation=gap))

    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding=3)]
    for (wide, narrow), step in zip(pairwise([256, 128, 64, 32]), (8, 8, 4), strict=True):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(wide, narrow, 2 * step, step, step // 2)]
        layers += [residual(narrow, gap) for gap in (1, 3, 5)]
    last = nn.LeakyReLU(0.1), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh()
    return ready(nn.Sequential(*layers, *last), randn(1, 80, n))


@case(96, 512)
def denoiser(n: int) -> Call:
    layers: list[nn.Module] = []
    for inputs, width in pairwise([3, 32, 32, 32, 32, 3]):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
    return ready(Residual(*layers[:-1]), randn(1, 3, n, n))


@case(64, 360)
def super_resolution(n: int) -> Call:
    first = nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    last = nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)
    return ready(nn.Sequential(*first, *last), randn(1, 1, n, n))


@case(1, 16)
def image_generator(n: int) -> Call:
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 256, 4)]
    for wide, narrow in pairwise([256, 128, 64, 32, 3]):
        layers += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
    return ready(nn.Sequential(*layers, nn.Tanh()), randn(n, 100, 1, 1))


@case(500, 16_000)
def temporal_convolutions(n: int) -> Call:
    def block(gap: int) -> nn.Module:
        causal = nn.ConstantPad1d((2 * gap, 0), 0.0), nn.Conv1d(48, 96, 3, dilation=gap)
        return Residual(*causal, nn.GLU(1), nn.Conv1d(48, 48, 1))

    blocks = (block(2**level) for level in range(6))
    return ready(nn.Sequential(nn.Conv1d(4, 48, 1), *blocks, nn.Conv1d(48, 2, 1)), randn(1, 4, n))


@case(1, 32)
def heartbeat_classifier(n: int) -> Call:
    layers: list[nn.Module] = []
    for inputs, width in pairwise([2, 16, 32, 64, 64]):
        layers += [nn.Conv1d(inputs, width, 9, padding=4), nn.ReLU(), nn.MaxPool1d(3)]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 5)
    return ready(nn.Sequential(*layers, *head), randn(n, 2, 5000))


@case(512, 8192)
def point_net(n: int) -> Call:
    layers: list[nn.Module] = []
    for inputs, width in pairwise([3, 64, 128, 512]):
        layers += [nn.Conv1d(inputs, width, 1), nn.BatchNorm1d(width), nn.ReLU()]
    head = Function(lambda x: x.amax(2)), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 40)
    return ready(nn.Sequential(*layers, *head), randn(2, 3, n))


@case(1, 8)
def mlp_mixer(n: int) -> Call:
    def mlp(width: int, hidden: int) -> list[nn.Module]:
        return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]

    flip, layers = Function(lambda x: x.transpose(1, 2)), list[nn.Module]()
    for _ in range(4):
        layers.append(Residual(nn.LayerNorm(256), flip, *mlp(196, 128), flip))
        layers.append(Residual(nn.LayerNorm(256), *mlp(256, 1024)))
    patches = nn.Conv2d(3, 256, 16, 16), nn.Flatten(2), flip
    head = Function(lambda x: x.mean(1)), nn.Linear(256, 100)
    return ready(nn.Sequential(*patches, *layers, *head), randn(n, 3, 224, 224))


@case(64, 256)
def style_transfer(n: int) -> Call:
    def conv(inputs: int, width: int, taps: int, step: int = 1) -> nn.Module:
        padded = nn.ReflectionPad2d(taps // 2), nn.Conv2d(inputs, width, taps, step)
        return nn.Sequential(*padded, nn.InstanceNorm2d(width, affine=True), nn.ReLU())

    grow = Function(lambda x: F.interpolate(x, scale_factor=2))
    down = conv(3, 16, 9), conv(16, 32, 3, 2), conv(32, 64, 3, 2)
    middle = (Residual(conv(64, 64, 3), conv(64, 64, 3)) for _ in range(2))
    up = grow, conv(64, 32, 3), grow, conv(32, 16, 3), nn.Conv2d(16, 3, 9, padding=4)
    return ready(nn.Sequential(*down, *middle, *up), randn(1, 3, n, n))


@case(96, 224)
def mobile_net_v2(n: int) -> Call:
    return ready(Logits("mobilenet_v2"), randn(1, 3, n, n))


@case(96, 224)
def reg_net(n: int) -> Call:
    return ready(Logits("regnet"), randn(1, 3, n, n))
