"""Two entry points with one set of weights: one stores vectors, and the other searches them.

tilewright compile samples/retriever.py:entries -o retriever.vmfb
tilewright run retriever.vmfb --entry search --input 2x64xf32
"""

import torch

import tilewright as tw


class Retriever(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = torch.nn.Linear(64, 32)
        self.register_buffer("index", torch.zeros(1000, 32))

    def store(self, slots: torch.Tensor, features: torch.Tensor) -> None:
        self.index[slots] = self._embed(features)

    def search(self, features: torch.Tensor) -> torch.Tensor:
        return (self._embed(features) @ self.index.T).argmax(-1)

    def _embed(self, features: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(self.project(features), dim=-1)


model, rows = Retriever().eval(), {0: torch.export.Dim("rows")}
features = torch.empty(8, 64)
entries = {
    "store": tw.Entry(model.store, (torch.arange(8), features), dynamic_shapes=(rows, rows)),
    "search": tw.Entry(model.search, (features,), dynamic_shapes=(rows,)),
}
