"""A decoder with a cache of its own, for the tests of masked keys."""

import torch
from torch import nn
from torch.nn import functional as F


def built_in(q, k, v, hidden):
    return F.scaled_dot_product_attention(q, k, v, ~hidden)


class Decoder(nn.Module):
    """Writes one slot of a cache in each call, and attends to the slots before `end`."""

    def __init__(self, attend=built_in, first=0.0, slots=1024, dtype=torch.float32):
        super().__init__()
        self.attend = attend
        for name in ("keys", "values"):
            self.register_buffer(name, torch.full((2, slots, 16), first, dtype=dtype))

    def store(self, k, v, slot):
        self.keys[:, slot], self.values[:, slot] = k.to(self.keys), v.to(self.values)
        return slot + 1

    def forward(self, q, k, v, slot, end):
        self.store(k, v, slot)
        hidden = torch.arange(self.keys.shape[1]) >= end[:, None]
        return self.attend(q, self.keys.to(q), self.values.to(q), hidden)


def step(slot, end, queries=1, **faults):
    """Returns the arguments of a `Decoder`. A fault replaces the first feature of q, k or v."""
    tensors = {x: torch.rand(2, queries if x == "q" else 1, 16) + 1 for x in "qkv"}
    for name, fault in faults.items():
        tensors[name][..., 0] = fault
    return *tensors.values(), torch.tensor([slot]), torch.full([queries], end)
