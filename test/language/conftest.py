from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

import tilewright as tw
import tiny


@dataclass
class Llama:
    folder: Path
    file: Path
    context: int
    program: tw.Program
    eager: Any
    tokenizer: Any

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.eager(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(prompt) :]


@pytest.fixture(scope="session")
def llama(made_once):
    """A checkpoint in bf16 with tied weights and a chat template, and its program."""
    context, tokenizer = 600, tiny.byte_level_tokenizer()

    def fill(folder):
        tokenizer.save_pretrained(folder)
        tiny.model("llama", tie_word_embeddings=True).bfloat16().save_pretrained(folder)
        tw.compile(f"hf:{folder}", context=context).save(folder / "llama.vmfb")

    file = (folder := made_once("llama", fill)) / "llama.vmfb"
    return Llama(folder, file, context, tw.load(file), tiny.eager(folder), tokenizer)
