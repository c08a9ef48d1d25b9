"""Completes a text with a Llama in a wrapper module of your own. Needs the extra `hf`.

python samples/complete_text.py "The sky is blue because"

`tilewright compile hf:NAME` does all of this for you. A wrapper is for a model that it does not
take, or for other inputs and results. The cache is in buffers, so it lives in the program.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import tilewright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LayerCache(torch.nn.Module):
    def __init__(self, heads: int, context: int, head_size: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, context, head_size))
        self.register_buffer("values", torch.zeros(1, heads, context, head_size))


@dataclass
class CacheWriter:
    """A cache to which each attention layer hands its new keys and values, to get all back."""

    layers: torch.nn.ModuleList
    positions: torch.Tensor

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[layer_idx]
        layer.keys[:, :, self.positions] = keys
        layer.values[:, :, self.positions] = values
        return layer.keys, layer.values


class Decoder(torch.nn.Module):
    """A wrapper that takes tokens and their positions, and returns the last token's logits."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.context = model, context
        self.layers = torch.nn.ModuleList(
            LayerCache(config.num_key_value_heads, context, config.head_dim)
            for _ in range(config.num_hidden_layers)
        )

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        visible = torch.arange(self.context) <= positions[:, None]
        return self.model(
            tokens,
            position_ids=positions[None],
            attention_mask=visible[None, None],
            cache=CacheWriter(self.layers, positions),
            logits_to_keep=1,
        ).logits[:, -1]


def compile_decoder(model: Any, context: int, weights: str | None = None) -> tw.Program:
    count = torch.export.Dim("count", max=context)
    examples = torch.zeros(1, 2, dtype=torch.int64), torch.arange(2)
    return tw.compile(
        Decoder(model, context).eval(),
        examples,
        dynamic_shapes=({1: count}, {0: count}),
        weights=weights,
    )


def likeliest_tokens(program: tw.Program, prompt: list[int], count: int) -> Iterator[int]:
    """Compiles one program that takes both a whole prompt and a token at a time."""
    tokens, start = prompt, 0
    for _ in range(count):
        logits = program(torch.tensor([tokens]), torch.arange(start, start + len(tokens)))
        tokens, start = [int(logits.argmax())], start + len(tokens)
        yield tokens[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("--model", default=MODEL, help="a Llama on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add")
    parser.add_argument("--weights", choices=["int8", "int4", "fp8"])
    flags = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {flags.model}: {str(error).splitlines()[0]}")
    prompt = tokenizer(flags.text).input_ids
    if not prompt or flags.tokens < 1:
        parser.error("expected a text, and at least one token to add")
    program = compile_decoder(model, len(prompt) + flags.tokens + 1, flags.weights)
    added = list(likeliest_tokens(program, prompt, flags.tokens))
    print(tokenizer.decode(prompt + added, skip_special_tokens=True))


if __name__ == "__main__":
    main()
