"""Single layers, whose IR the tests of passes look at."""

import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

A, B = torch.randn(8, 4), torch.randn(8, 4)
FILTERS = torch.randn(32, 32, 3, 3)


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


two_entries = {
    "first": tw.Entry(lambda x: x @ A, (torch.ones(5, 8),)),
    "second": tw.Entry(lambda x: x @ B, (torch.ones(5, 8),)),
}
