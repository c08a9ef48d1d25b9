"""Single layers, whose IR the tests of passes look at."""

import torch
import torch.nn.functional as F
from torch import nn

A, B, C = torch.randn(3, 8, 4)
FILTERS = torch.randn(32, 32, 3, 3)


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()).eval()


def attention(q, k):
    weights = (q @ q.T).softmax(-1)
    return (q @ k.T).softmax(-1) @ k, weights @ q, weights


def convolutions(x):
    return F.conv2d(F.conv2d(x, FILTERS * 2, padding=1), FILTERS, stride=2)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 4))

    def forward(self, at, new, later):
        self.rows[at] = new
        return self.rows.sum() * A[later]


class LookingUp(Remembering):
    def forward(self, at, new, later):
        self.rows[at] = new
        return A[later + self.rows.sum().long()]


def two_lengths(q, k):
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(attend(q, k, k), k[:1000], k[:1000])
