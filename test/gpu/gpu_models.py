"""Small models that run on Vulkan, and that are compiled for CUDA and HIP."""

import torch
from torch import nn
from torch.nn import functional as F


def convolutional():
    layers = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16), nn.Conv2d(16, 24, 3, 2, 1)),
        *(nn.GroupNorm(4, 24), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)),
    )
    layers[1].running_var.uniform_(0.5, 2)
    return layers.eval()


def encoder_layer():
    """One layer of MiniLM's sizes, with random weights and a small vocabulary."""
    import transformers as hf

    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    return hf.BertModel(hf.BertConfig(vocab_size=100, num_hidden_layers=1, **sizes)).eval()


class Gated(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.gate, self.up = nn.Linear(features, width), nn.Linear(features, width)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Stack(nn.Module):
    """Its head is tied to its embedding, and its last layer counts what it has seen."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(32, 32), nn.ReLU()), Counting()])
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.ones(4, 32))

    def forward(self, x):
        self.seen[1] = self.seen[1] + x.sum(0)
        return x * self.seen.mean(0).tanh()
