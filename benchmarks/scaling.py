"""Whether compile time and memory grow no faster than the model: MiniLM's layer, 6 and 60 times."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers as hf

import tilewright as tw
import zoo
from harness import check_answers, print_header, print_machine, print_row


def measure(layers: int) -> tuple[float, ...]:
    """Megabytes of weights, seconds, and peak megabytes of this process and its largest child."""
    torch.manual_seed(0)
    config = hf.BertConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=12, num_hidden_layers=layers
    )
    model = zoo.Model("bert", hf.BertModel(config).eval(), zoo.tokens())
    args, kwargs = model.inputs.args, model.inputs.kwargs
    start = time.perf_counter()
    program = tw.compile(model.module, args, kwargs)
    seconds = time.perf_counter() - start
    peaks = [
        resource.getrusage(who).ru_maxrss * 1024 / 1e6
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ]
    expected = model.module(*args, **kwargs)[0].detach().numpy()
    check_answers({"Tilewright": lambda: program(*args, **kwargs)[0]}, expected)
    return model.weight_bytes / 1e6, seconds, *peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[6, 60], help="default: 6 60")
    depths = parser.parse_args().layers
    print_machine("torch", "iree-base-compiler", "transformers")
    print_header(["layers", "weights, MB", "compile, s", "peak of Python, MB", "peak of IREE, MB"])
    rows = []
    for layers in depths:
        # A process's peak never falls, so each depth gets its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            rows.append(child.submit(measure, layers).result())
        print_row(layers, *(f"{value:.1f}" for value in rows[-1]))
    growth = [last / first for first, last in zip(rows[0], rows[-1], strict=True)]
    print_row(f"{depths[-1] / depths[0]:.1f}x", *(f"{factor:.1f}x" for factor in growth))


if __name__ == "__main__":
    main()
