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
def llama(tmp_path_factory):
    """A checkpoint in bf16 with tied weights and a chat template, and its program."""
    folder, context = tmp_path_factory.mktemp("llama"), 600
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny.model("llama", tie_word_embeddings=True).bfloat16().save_pretrained(folder)
    file = folder / "llama.vmfb"
    tw.compile(f"hf:{folder}", context=context).save(file)
    return Llama(folder, file, context, tw.load(file), tiny.eager(folder), tokenizer)
