"""Scores a corpus against a query: the example of docs/why-slow.md.

tilewright compile samples/search.py:Search --input 4x384xf32 -o search.vmfb
"""

import numpy as np
import torch
from torch.nn import functional


class Search(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.project = torch.nn.Linear(384, 384)
        embeddings = np.random.default_rng(0).normal(size=(50_000, 384))
        self.corpus = functional.normalize(torch.from_numpy(embeddings))

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        queries = functional.normalize(self.project(queries))
        scores = queries.to(self.corpus.dtype) @ self.corpus.T
        return torch.softmax(20 * scores, dim=-1)


def mended() -> Search:
    search = Search()
    search.corpus = search.corpus.float()
    return search
