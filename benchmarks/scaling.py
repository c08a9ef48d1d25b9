"""Whether compile time and memory grow no faster than the model: MiniLM's layer, 6 and 60 times."""

import argparse
import contextlib
import multiprocessing
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
import transformers as hf

import tilewright as tw
import zoo
from harness import check_answers, print_header, print_machine, print_row

_POLL_SECONDS = 0.05


def peak(status: str) -> float:
    """In megabytes, from the text of a process's status. One that has ended has none."""
    return sum(int(each) * 1024 / 1e6 for each in re.findall(r"VmHWM:\s*(\d+) kB", status))


def peak_of_iree(done: threading.Event) -> float:
    """By polling, since `getrusage` counts the parent's memory into a child's peak."""
    highest = 0.0
    while not done.wait(_POLL_SECONDS):
        with contextlib.suppress(OSError):  # a thread or a child has just ended
            for children in Path("/proc/self/task").glob("*/children"):
                for child in children.read_text().split():
                    status = Path("/proc", child, "status").read_text()
                    if status.startswith("Name:\tiree"):
                        highest = max(highest, peak(status))
    return highest


def measure(layers: int) -> tuple[float, ...]:
    """Megabytes of weights, seconds, and peak megabytes of this process and its largest child."""
    torch.manual_seed(0)
    config = hf.BertConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=12, num_hidden_layers=layers
    )
    model = zoo.Model("bert", hf.BertModel(config).eval(), zoo.tokens())
    args, kwargs = model.inputs.args, model.inputs.kwargs
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watcher, start = pool.submit(peak_of_iree, done), time.perf_counter()
        try:
            program = tw.compile(model.module, args, kwargs)
        finally:
            done.set()
        seconds = time.perf_counter() - start
    peaks = peak(Path("/proc/self/status").read_text()), watcher.result()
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
