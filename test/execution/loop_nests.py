"""Seeded random programs of the kinds that the loop scheduler fuses, at sizes that fill vectors.

A program is a few steps on one tensor. Each step is continuous, so the results can be compared with
float64's.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support import DYNAMIC

SHORT, LONG = [2, 3, 3, 4], [17, 24, 32, 45, 64, 70]


def pointwise(rng, shape):
    return rng.choice(
        [
            torch.tanh,
            torch.sin,
            lambda x: (x * x + 1) ** -1.5,
            lambda x: (x.abs() + 1).log() / 3,
            lambda x: x.clamp(-1, 2) * x,
        ]
    )


def broadcast(rng, shape):
    """The other operand lacks some axes, so its work belongs in an outer loop."""
    other = torch.randn([rng.choice([1, size]) if at else 1 for at, size in enumerate(shape)])
    return lambda x: x * other.to(x.dtype).exp().sigmoid() + 1


def permute(rng, shape):
    order = [0, *rng.sample(range(1, len(shape)), len(shape) - 1)]
    return lambda x: x.permute(order) * 0.5


def pairs(rng, shape):
    axis = rng.randrange(1, len(shape))
    return lambda x: (x.unsqueeze(axis) - x.unsqueeze(axis + 1)).abs().mean(axis)


def normalize(rng, shape):
    axis = rng.randrange(len(shape))
    return rng.choice(
        [
            lambda x: x.softmax(axis),
            lambda x: F.normalize(x.tanh() + 2, dim=axis),
            lambda x: x - x.amax(axis, True),
            lambda x: x / (x.square().sum(axis, True) + 1).sqrt(),
        ]
    )


def stencil(rng, shape):
    axis, mode = rng.randrange(1, len(shape)), rng.choice(["constant", "reflect", "replicate"])

    def padded(x):
        wide = F.pad(x.movedim(axis, -1).flatten(0, -2)[None], (1, 1), mode)
        return (wide[0, :, 2:] - wide[0, :, :-2]).view(x.movedim(axis, -1).shape).movedim(-1, axis)

    def assigned(x):
        y, inner = x.clone(), shape[axis] - 1
        y.narrow(axis, 1, inner).copy_(x.narrow(axis, 0, inner) + x.narrow(axis, 1, inner))
        return y

    return rng.choice([padded, assigned, lambda x: x.roll(1, axis) - x.roll(-2, axis) + x])


def gather(rng, shape):
    axis = rng.randrange(1, len(shape))
    indices = torch.randint(shape[axis], (rng.choice(SHORT + LONG),))
    return lambda x: x.index_select(axis, indices)


def gather_by_data(rng, shape):
    """The indices depend on the call, so they have a check. Each is the same in any precision."""
    axis = rng.randrange(1, len(shape))
    offsets = torch.randint(-shape[axis], shape[axis], (rng.choice(SHORT + LONG),))

    def lookup(x):
        return x.movedim(axis, 0)[offsets + x.isnan().any()].movedim(0, axis)

    return lookup


def bags(rng, shape):
    """Reduces segments of any length along the second axis."""
    indices, mode = torch.randint(shape[1], (90,)), rng.choice(["sum", "mean", "max"])
    offsets = F.pad(torch.randint(91, (rng.choice(SHORT + LONG) - 1,)).sort().values, (1, 0))

    def reduce(x):
        table = x.movedim(1, 0)
        totals = F.embedding_bag(indices, table.flatten(1), offsets, mode=mode)
        return totals.view(len(offsets), *table.shape[1:]).movedim(0, 1)

    return reduce


def interleave(rng, shape):
    axis = rng.randrange(1, len(shape))
    return lambda x: torch.stack([x, 1 - x], axis + 1).flatten(axis, axis + 1)


def thin_product(rng, shape):
    matrix = torch.randn(shape[-1], rng.choice(SHORT)) / math.sqrt(shape[-1])
    return lambda x: x @ matrix.to(x.dtype)


STEPS = [
    *(pointwise, broadcast, permute, pairs, normalize, stencil),
    *(gather, gather_by_data, bags, interleave, thin_product),
]


def draw_nest(rng):
    """Returns a function, its arguments, and their dynamic shapes. The first axis is a batch."""
    shape = [rng.choice(LONG), rng.choice(LONG), rng.choice(SHORT + LONG)]
    example = value = torch.randn(rng.choice([shape, rng.sample(shape, 3), shape[::2]]))
    steps = []
    for kind in rng.sample(STEPS, rng.randint(3, 6)):
        steps.append(kind(rng, value.shape))
        value = steps[-1](value)
        print(kind.__name__, [*value.shape])

    def function(x):
        for step in steps:
            x = step(x)
        return x

    return function, [example], rng.choice([None, None, [{0: DYNAMIC}]])


def draw_stencils(rng):
    """Returns a function of an image that outgrows any L2, and its argument."""
    height, width = rng.randint(1100, 1300), rng.randint(1000, 1100)
    sides = [(rng.choice([3, 5, 9]), rng.choice([1, 3, 7])) for _ in range(rng.randint(2, 3))]
    filters = [torch.rand(1, 1, *each) / math.prod(each) for each in sides]
    strides, paddings = ([rng.choice(x) for _ in sides] for x in ([1, 1, (1, 2)], [0, 1, 2]))
    print(height, width, sides, strides, paddings)

    def function(x):
        for weight, stride, padding in zip(filters, strides, paddings, strict=True):
            x = F.conv2d(x, weight.to(x.dtype), None, stride, padding).tanh()
        return x

    return function, torch.randn(1, 1, height, width)


def draw_convolution(rng):
    """Returns a convolution with what follows it, and an image whose result outgrows any L2."""
    channels, features, taps = (
        rng.choice([3, 16, 32]),
        rng.choice([32, 48, 40]),
        rng.choice([1, 3, 3]),
    )
    batch, side = rng.choice([(1, 200), (2, 150), (24, 32)])
    shape = batch, channels, side + rng.choice([0, 0, 2, 7]), side + rng.randrange(9)
    tails = {
        "group norm": nn.GroupNorm(8, features),
        "instance norm": nn.InstanceNorm2d(features),
        "softmax": nn.Softmax(1),
        "pooling": nn.MaxPool2d(rng.choice([2, 4])),
        "global pooling": nn.AdaptiveAvgPool2d(1),
    }
    print(shape, features, taps, tail := rng.choice([*tails]))
    first, second = (
        nn.Conv2d(2, channels, 1),
        nn.Conv2d(channels, features, taps, padding=taps // 2),
    )
    layers = first, second, nn.LeakyReLU(0.5), tails[tail], nn.Conv2d(features, 16, 1)
    return nn.Sequential(*layers).eval(), torch.randn(batch, 2, *shape[2:])
