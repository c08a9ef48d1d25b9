"""A language model beside llama.cpp: speed, quality, sizes and memory."""

import argparse
import runpy
import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as hf

import limits
import llama_peer
import tilewright as tw
from decoders import (
    EXACT_TOLERANCE,
    PROMPT,
    STEPS,
    Compiled,
    Decoder,
    Quality,
    decode,
    quality,
    teacher_forced,
)
from footprint import footprint, megabytes
from harness import Engine, Rows, milliseconds, print_machine, print_table, race

ROOT = Path(__file__).parent.parent
PEERS = {"default": "f16", "int8": "Q8_0", "int4": "Q4_0", "int4-calibrated": "Q4_0"}
SOURCES = ("hf", "wrapper")
CONTEXT, SMALL_CACHE, LARGE_CACHE = 2048, 256, 4096
_PASSAGE_TOKENS, _CALIBRATION_CHARACTERS = 512, 1800
# Far more than any cache holds, so that this is the bandwidth of memory.
_STREAM_BYTES = 1 << 30
# In nats. Rounding the weights to 4 bits stays well below this, and a wrong kernel does not.
_MAX_DIVERGENCE = 1.0


class Bench:
    """Makes each program, file and reference at its first use."""

    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.model, self.formats, self.rounds = flags.model, flags.formats, flags.rounds
        builds = [(form, source) for form in flags.formats for source in flags.sources]
        self.builds = [each for each in builds if each != ("int4-calibrated", "wrapper")]
        self.failures: list[str] = []
        self._folder, self._gguf_folder = folder, flags.keep or folder
        self._programs: dict[Path, Compiled] = {}

    @cached_property
    def eager(self) -> Any:
        return hf.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)

    @cached_property
    def passages(self) -> list[list[int]]:
        """English of two kinds that every checkout has."""
        tokenizer = hf.AutoTokenizer.from_pretrained(self.model)
        terms = (ROOT / "LICENSE").read_text().partition("1. Definitions.")[2]
        texts = [" ".join(text.split()) for text in (topics["execmodel"], terms)]
        return [tokenizer(text).input_ids[:_PASSAGE_TOKENS] for text in texts]

    @cached_property
    def expected(self) -> list[np.ndarray]:
        with torch.no_grad():
            return [self.eager(torch.tensor([each])).logits[0].numpy() for each in self.passages]

    def ours(self, form: str, source: str, context: int = CONTEXT) -> Compiled:
        path = self._folder / f"{form}-{source}-{context}.vmfb"
        if path not in self._programs:
            make = partial(tw.compile, f"hf:{self.model}")
            if source == "wrapper":
                sample = runpy.run_path(str(ROOT / "samples/complete_text.py"))
                make = partial(sample["compile_decoder"], self.eager)
            start = time.perf_counter()
            weights, _, is_calibrated = form.partition("-")
            texts: dict[str, Any] = {"calibration": calibration_texts()} if is_calibrated else {}
            make(context=context, weights=None if form == "default" else weights, **texts).save(
                path
            )
            self._programs[path] = Compiled(path, time.perf_counter() - start)
        return self._programs[path]

    def gguf(self, form: str) -> Path:
        return llama_peer.gguf_file(self.model, PEERS[form], self._gguf_folder)

    def contenders(self, form: str) -> dict[str, Decoder]:
        ours = {f"{form}, {how}": self.ours(form, how) for of, how in self.builds if of == form}
        return {**ours, _peer(form): llama_peer.Llama(self.gguf(form), CONTEXT)}

    def check(self, name: str, found: Quality) -> None:
        is_exact = found.agreement == 1 and found.largest_error <= EXACT_TOLERANCE
        if not (is_exact if name.startswith("default") else found.divergence <= _MAX_DIVERGENCE):
            self.failures.append(f"{name} is wrong: {found}")

    def fill(self, name: str, decoder: Decoder) -> None:
        """Runs the prompt and the steps that are timed, and checks their logits."""
        logits = teacher_forced(decoder, self.passages[0][: PROMPT + STEPS], PROMPT)
        self.check(name, quality(logits, self.expected[0][PROMPT - 1 : PROMPT + STEPS]))


def calibration_texts() -> list[str]:
    """The starts of topics of Python's manual that share no text with the passages."""
    judged = " ".join(topics["execmodel"].split())
    texts = (" ".join(topics[name].split())[:_CALIBRATION_CHARACTERS] for name in sorted(topics))
    return [x for x in texts if len(x) == _CALIBRATION_CHARACTERS and x[-200:] not in judged]


def _peer(form: str) -> str:
    return f"llama.cpp {PEERS[form]}"


def speed_rows(bench: Bench) -> Rows:
    yield [
        "tokens/s",
        f"prompt of {PROMPT}",
        "over llama.cpp",
        f"{STEPS} steps",
        "over llama.cpp",
        "share of the bandwidth",
    ]
    for form in bench.formats:
        contenders, tokens = bench.contenders(form), bench.passages[0]
        engines: dict[str, Engine] = {"stream": limits.read_stream(_STREAM_BYTES)}
        for name, decoder in contenders.items():
            bench.fill(name, decoder)
            engines[f"{name} prompt"] = partial(decoder, tokens[:PROMPT], 0)
            engines[f"{name} steps"] = partial(decode, decoder, tokens)
        times = race(engines, bench.rounds)
        bandwidth = _STREAM_BYTES / times["stream"]
        for name, decoder in contenders.items():
            cells = [name]
            for part, count in (("prompt", PROMPT), ("steps", STEPS)):
                seconds, peer = times[f"{name} {part}"], times[f"{_peer(form)} {part}"]
                cells += [f"{count / seconds:.1f}", f"{peer / seconds:.2f}"]
            size = bench.gguf(form).stat().st_size
            if isinstance(decoder, Compiled):
                size = decoder.weight_bytes
            share = size * STEPS / times[f"{name} steps"] / bandwidth
            yield [*cells, f"{share:.0%} of {bandwidth / 1e9:.1f} GB/s"]


def quality_rows(bench: Bench) -> Rows:
    expected = np.concatenate(bench.expected)
    yield [
        f"against eager, {len(expected)} steps",
        "same greedy token",
        "largest logit error",
        "mean KL divergence",
        "over llama.cpp's",
    ]
    for form in bench.formats:
        found = {}
        for name, decoder in bench.contenders(form).items():
            logits = [teacher_forced(decoder, tokens, 1) for tokens in bench.passages]
            found[name] = quality(np.concatenate(logits), expected)
        for name, each in found.items():
            bench.check(name, each)
            ratio = each.divergence / found[_peer(form)].divergence
            errors = f"{each.largest_error:.2e}", f"{each.divergence:.2e}"
            yield [name, f"{each.agreement:.1%}", *errors, f"{ratio:.2f}"]


def cost_rows(bench: Bench) -> Rows:
    yield ["", "file, MB", "GGUF, MB", "ratio", "compile, s", "load, s", "first call, s"]
    for form, source in bench.builds:
        ours = bench.ours(form, source)
        size, peer = ours.path.stat().st_size, bench.gguf(form).stat().st_size
        yield [
            f"{form}, {source}",
            megabytes(size),
            megabytes(peer),
            f"{size / peer:.2f}",
            f"{ours.compile_seconds:.1f}",
            f"{ours.load_seconds:.2f}",
            f"{ours.first_call_seconds:.2f}",
        ]


def memory_rows(bench: Bench) -> Rows:
    yield ["MB for `generate`", "peak resident", "file", "cache", "beyond those two"]
    # A prompt that nearly fills the cache has touched all of it, in chunks of the largest size.
    tokens = np.resize(bench.passages, CONTEXT - 2 * STEPS).tolist()
    text = hf.AutoTokenizer.from_pretrained(bench.model).decode(tokens, skip_special_tokens=True)
    flags = ["--raw", f"--prompt={text}", "--max-tokens", STEPS, "--top-p", 0.9, "--seed", 0]
    for form in bench.formats:
        ours = bench.ours(form, "hf")
        peak, size = footprint("generate", ours.path, *flags).resident, ours.path.stat().st_size
        beyond = peak - size - ours.cache_bytes
        yield [form, *map(megabytes, (peak, size, ours.cache_bytes, beyond))]


def cache_rows(bench: Bench) -> Rows:
    yield [f"ms for a step at {PROMPT}", f"{SMALL_CACHE} slots", f"{LARGE_CACHE} slots", "ratio"]
    for form, source in bench.builds:
        engines: dict[str, Engine] = {}
        for context in (SMALL_CACHE, LARGE_CACHE):
            ours = bench.ours(form, source, context)
            bench.fill(f"{form}, {source}, {context} slots", ours)
            engines[str(context)] = partial(ours, [bench.passages[0][PROMPT]], PROMPT)
        small, large = race(engines, bench.rounds).values()
        yield [f"{form}, {source}", *map(milliseconds, (small, large)), f"{large / small:.2f}"]


PARTS: dict[str, Callable[[Bench], Rows]] = {
    "speed": speed_rows,
    "quality": quality_rows,
    "costs": cost_rows,
    "memory": memory_rows,
    "cache": cache_rows,
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    for flag, choices in (("--parts", PARTS), ("--formats", PEERS), ("--sources", SOURCES)):
        add(flag, nargs="+", choices=list(choices), default=list(choices), help="default: all")
    add("--model", default=llama_peer.MODEL, help="a Llama on Hugging Face, or a folder")
    add("--rounds", type=int, default=6, help="bursts for each engine")
    add("--keep", type=Path, metavar="DIR", help="keeps one model's GGUF files, and reuses them")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    hf.logging.disable_progress_bar()
    print_machine("torch", "llama-cpp-python", "iree-base-compiler", "transformers")
    with TemporaryDirectory() as folder:
        bench = Bench(flags, Path(folder))
        for part in flags.parts:
            print_table(PARTS[part](bench))
    sys.exit("\n".join(bench.failures) or None)


if __name__ == "__main__":
    main()
