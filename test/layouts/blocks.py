"""Blocks of the usual networks, written as their authors write them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD = 64, 16


def split_heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class EncoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        q, k, v = (split_heads(each(x)) for each in (self.q, self.k, self.v))
        y = (q @ k.mT / HEAD**0.5).softmax(-1) @ v
        x = self.first(x + self.out(y.transpose(1, 2).flatten(2)))
        return self.second(x + self.down(F.gelu(self.up(x))))


class DecoderBlock(nn.Module):
    """With grouped heads, rotary embeddings and a gate."""

    def __init__(self):
        super().__init__()
        self.q, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, 2 * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.register_buffer("cos", torch.randn(128, HEAD))
        self.register_buffer("sin", torch.randn(128, HEAD))

    def rotate(self, x):
        a, b = x.chunk(2, -1)
        length = x.shape[2]
        return x * self.cos[:length] + torch.cat([-b, a], -1) * self.sin[:length]

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def forward(self, x, *where):
        y = self.first(x)
        q, k, v = (split_heads(each(y)) for each in (self.q, self.k, self.v))
        y = self.attend(self.rotate(q), self.rotate(k), v, *where)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class CachedBlock(DecoderBlock):
    def __init__(self):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 2, 128, HEAD))

    def attend(self, q, k, v, positions):
        self.keys[:, :, positions], self.values[:, :, positions] = k, v
        mask = torch.arange(128) <= positions[:, None]
        return F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)

    def forward(self, x, positions):
        return super().forward(x, positions)


def normed(inputs, outputs, size, stride=1):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs, stride):
        super().__init__()
        self.narrow, self.middle = normed(inputs, 32, 1), normed(32, 32, 3, stride)
        self.widen = normed(32, 128, 1)
        self.shortcut = normed(inputs, 128, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.widen(self.middle(self.narrow(x).relu()).relu())
        return (y + self.shortcut(x)).relu()


class ResNetStage(nn.Sequential):
    """Between a stem and a head."""

    def __init__(self):
        stem = normed(3, 32, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
        super().__init__(*stem, Bottleneck(32, 2), Bottleneck(128, 1), *head)
        self.eval()
