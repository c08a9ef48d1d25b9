"""A small perceptron. Each layer, with its bias and activation, becomes one kernel.

tilewright compile samples/mlp.py:Mlp --input 'f32[batch,784]' -o mlp.vmfb
"""

import torch


class Mlp(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(784, 256)
        self.output = torch.nn.Linear(256, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        scores = self.output(torch.nn.functional.gelu(self.hidden(pixels)))
        return torch.softmax(scores, dim=-1)
