"""Ranks sentences by how close their meaning is to a query's. Needs the extra `models`.

python samples/sentence_similarity.py "How do I bake bread?" "Knead the dough." "Stocks fell."

One program serves every batch size and length: it embeds the query alone, then the sentences in
padded batches.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import tilewright as tw

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32


class Embedder(torch.nn.Module):
    """Returns the mean of the tokens' states, without the padding, scaled to unit length."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None].to(states.dtype)
        return torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1), dim=-1)


def compile_embedder(encoder: torch.nn.Module, max_length: int) -> tw.Program:
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=max_length)}
    examples = tuple(torch.ones(2, 16, dtype=torch.int64) for _ in range(2))
    return tw.compile(Embedder(encoder).eval(), examples, dynamic_shapes=(axes, axes))


def embed(
    program: tw.Program, tokenizer: Any, sentences: Sequence[str], max_length: int
) -> torch.Tensor:
    embeddings = []
    for start in range(0, len(sentences), BATCH):
        batch = list(sentences[start : start + BATCH])
        tokens = tokenizer(
            batch, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        embeddings.append(program(tokens["input_ids"], tokens["attention_mask"]))
    return torch.cat(embeddings)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+", metavar="sentence")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    flags = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    try:
        encoder = transformers.AutoModel.from_pretrained(flags.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {flags.model}: {str(error).splitlines()[0]}")
    max_length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    program = compile_embedder(encoder, max_length)
    (query,) = embed(program, tokenizer, [flags.query], max_length)
    scores = embed(program, tokenizer, flags.sentences, max_length) @ query
    for position in scores.argsort(descending=True):
        print(f"{scores[position]:6.3f}  {flags.sentences[position]}")


if __name__ == "__main__":
    main()
