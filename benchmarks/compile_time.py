"""How long compiling takes, in a fresh process that has already imported the libraries."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import transformers as hf

import tilewright as tw
from harness import print_header, print_machine, print_row


def chain(x: torch.Tensor) -> torch.Tensor:
    for step in range(500):
        x = torch.tanh(x * (1 + step / 1000) + 0.1) - x
    return x


def chained() -> Callable[[], object]:
    return partial(tw.compile, chain, (torch.ones(64, 256),))


def minilm() -> Callable[[], object]:
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    return partial(tw.compile, model, (torch.randint(999, (1, 128)),))


def smollm() -> Callable[[], object]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hf.AutoModelForCausalLM.from_pretrained(name)  # downloads it, and imports its code
    return partial(tw.compile, f"hf:{name}")


CASES: dict[str, Callable[[], Callable[[], object]]] = {
    "SmolLM2-135M, from its checkpoint": smollm,
    "all-MiniLM-L6-v2, 128 tokens": minilm,
    "a chain of 2,000 elementwise operations": chained,
}


def seconds_for(name: str) -> float:
    compile_it, start = CASES[name](), time.perf_counter()
    compile_it()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of which the fastest counts")
    rounds = parser.parse_args().rounds
    print_machine("torch", "iree-base-compiler")
    print_header(["model", "seconds to compile"])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in CASES:
            print_row(name, f"{min(pool.map(seconds_for, [name] * rounds)):.1f}")


if __name__ == "__main__":
    main()
