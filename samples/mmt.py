"""The feed-forward matmul of a 3B Llama: f32 activations [B, M, 3200], f16 weights [8640, 3200].

tilewright compile samples/mmt.py:mmt --input '?x?x3200xf32' --input 8640x3200xf16 -o mmt.vmfb
tilewright compile samples/mmt.py:ConstantMmt --input '?x?x3200xf32' -o constant.vmfb
"""

import torch


def mmt(activations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiplies each batch of activations by the transposed weights."""
    batch = weights.unsqueeze(0).expand(activations.shape[0], -1, -1)
    return torch.bmm(activations, batch.transpose(1, 2).to(torch.float32))


class ConstantMmt(torch.nn.Module):
    """The same job with weights that are known, and so packed, at compile time."""

    def __init__(self, outputs: int = 8640, inputs: int = 3200) -> None:
        super().__init__()
        values = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
        self.weights = torch.nn.Parameter((values / inputs**0.5).half(), requires_grad=False)

    def forward(self, activations: torch.Tensor) -> torch.Tensor:
        return mmt(activations, self.weights)
