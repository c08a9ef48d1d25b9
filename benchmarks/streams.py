"""Generating beside llama.cpp's Q8_0: several streams, a long context, and a second turn."""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as hf

import limits
import llama_peer
import tilewright as tw
from decoders import Compiled, Decoder, quality, teacher_forced
from harness import Engine, Rows, milliseconds, print_machine, print_table, race
from tilewright_runtime.tasks.text.drafts import Drafter
from tilewright_runtime.tasks.text.sampling import Sampler
from tilewright_runtime.tasks.text.settings import Settings

CONTEXT, STREAMS, NEW_TOKENS = 4096, 8, 64
SHORT, LONG, FIRST_TURN, SECOND_TURN = 128, 3000, 2000, 30
_STEPS, _JUDGED, _VOCABULARY = 16, 256, 151_936
_PEER = "llama.cpp"
# Far more than any cache holds, so that this is the bandwidth of memory.
_STREAM_BYTES = 1 << 30
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature 0.7": {},
    "top-k 50": {"top_k": 50},
    "top-p 0.9": {"temperature": 1, "top_p": 0.9},
    "top-p 0.5 at temperature 2": {"temperature": 2, "top_p": 0.5},
    "min-p 0.05": {"min_p": 0.05},
    "top-k 1,000, top-p 0.95, min-p 0.01": {"top_k": 1000, "top_p": 0.95, "min_p": 0.01},
}


class Bench:
    """Makes each program and file at its first use."""

    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.model, self.caches, self.rounds = flags.model, flags.caches, flags.rounds
        self._folder = flags.keep or folder

    @cached_property
    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.model)

    @cached_property
    def prose(self) -> list[int]:
        text = " ".join(topics["specialnames"].split())
        return self.tokenizer(text, verbose=False).input_ids

    def ours(self, cache: str, weights: str | None = "int8") -> Compiled:
        path, start = self._folder / f"{weights}-{cache}.vmfb", time.perf_counter()
        if not path.exists():
            make = partial(tw.compile, f"hf:{self.model}", context=CONTEXT, streams=STREAMS)
            make(cache=cache, weights=weights).save(path)
        return Compiled(path, time.perf_counter() - start)

    def with_large_vocabulary(self) -> Compiled:
        """The new tokens are copies of the last half, which are rare."""
        if not (path := self._folder / "vocabulary.vmfb").exists():
            model = hf.AutoModelForCausalLM.from_pretrained(self.model)
            own = model.config.vocab_size
            table = model.resize_token_embeddings(_VOCABULARY, mean_resizing=False).weight.data
            table[own:] = table[own // 2 + torch.arange(_VOCABULARY - own) % (own // 2)]
            model.save_pretrained(folder := self._folder / "vocabulary")
            tw.compile(f"hf:{folder}", weights="int8").save(path)
        return Compiled(path, 0)

    def peer(self, context: int = CONTEXT, streams: int = 1) -> llama_peer.Llama:
        file = llama_peer.gguf_file(self.model, "Q8_0", self._folder)
        return llama_peer.Llama(file, context, streams)

    def decoders(self) -> dict[str, Decoder]:
        return {**{f"{each} cache": self.ours(each) for each in self.caches}, _PEER: self.peer()}


def _steps(decoder: Decoder, tokens: Sequence[int], start: int) -> None:
    for at in range(start, start + _STEPS):
        decoder([tokens[at]], at)


def _against_peer(times: dict[str, float], tokens: int) -> dict[str, list[str]]:
    return {name: [f"{tokens / x:.1f}", f"{times[_PEER] / x:.2f}"] for name, x in times.items()}


def batch_rows(bench: Bench) -> Rows:
    """No prompt comes twice in a row, so none is found in the cache."""
    yield [f"{STREAMS} prompts, {NEW_TOKENS} new tokens each", "tokens/s", "over llama.cpp"]
    lengths = np.linspace(20, 80, STREAMS).astype(int)
    sets = [
        [bench.prose[start + 100 * at :][:length] for at, length in enumerate(lengths)]
        for start in (0, 1000, 2000)
    ]

    def in_turn(answer: Callable[[list[list[int]]], object]) -> Engine:
        prompts = itertools.cycle(sets)
        return lambda: answer(next(prompts))

    settings: Any = {"temperature": 0, "min_tokens": NEW_TOKENS, "max_tokens": NEW_TOKENS}
    engines = {
        f"{each} cache": in_turn(partial(tw.generate_many, bench.ours(each).program, **settings))
        for each in bench.caches
    }
    engines[_PEER] = in_turn(partial(bench.peer(256, STREAMS).answer, count=NEW_TOKENS))
    for name, cells in _against_peer(race(engines, bench.rounds), STREAMS * NEW_TOKENS).items():
        yield [name, *cells]


def long_rows(bench: Bench) -> Rows:
    yield ["tokens/s", f"prompt of {LONG:,}", "over llama.cpp", "steps after it", "over llama.cpp"]
    decoders = bench.decoders()
    prompts = race({k: partial(x, bench.prose[:LONG], 0) for k, x in decoders.items()}, 2)
    steps = {name: partial(_steps, each, bench.prose, LONG) for name, each in decoders.items()}
    after = _against_peer(race(steps, bench.rounds), _STEPS)
    for name, cells in _against_peer(prompts, LONG).items():
        yield [name, *cells, *after[name]]


def short_rows(bench: Bench) -> Rows:
    yield [f"one stream at {SHORT}", "tokens/s", "over llama.cpp", "share of the bandwidth"]
    decoders = bench.decoders()
    for each in decoders.values():
        each(bench.prose[:SHORT], 0)
    engines = {name: partial(_steps, each, bench.prose, SHORT) for name, each in decoders.items()}
    times = race({**engines, "stream": limits.read_stream(_STREAM_BYTES)}, bench.rounds)
    bandwidth = _STREAM_BYTES / times.pop("stream")
    for name, cells in _against_peer(times, _STEPS).items():
        share = ""
        if isinstance(ours := decoders[name], Compiled):
            size = ours.weight_bytes + ours.cache_bytes * SHORT // (STREAMS * CONTEXT)
            share = f"{size * _STEPS / times[name] / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        yield [name, *cells, share]


def turn_rows(bench: Bench) -> Rows:
    """Each second turn differs from the last, so only the first is found in the cache."""
    yield [f"ms after {FIRST_TURN:,}", "first token", f"{SECOND_TURN} tokens alone", "ratio"]
    for cache in bench.caches:
        program, fed = bench.ours(cache).program, bench.ours(cache)
        first, starts = bench.prose[:FIRST_TURN], itertools.cycle(range(LONG, LONG + 900, 100))

        def turn(program: tw.Program = program, first: Any = first, starts: Any = starts) -> int:
            prompt = first + bench.prose[next(starts) :][:SECOND_TURN]
            return next(tw.generate(program, prompt, temperature=0, min_tokens=1).token_ids())

        turn(), fed(first, 0)
        alone = partial(fed, bench.prose[LONG:][:SECOND_TURN], FIRST_TURN)
        ours, least = race({"turn": turn, "alone": alone}, bench.rounds).values()
        yield [f"{cache} cache", milliseconds(ours), milliseconds(least), f"{ours / least:.2f}"]


def guess_rows(bench: Bench) -> Rows:
    yield ["answer", "tokens", "guessed", "tokens/s", "over the speed without guesses"]
    passage = bench.tokenizer.decode(bench.prose[:120])
    requests: dict[str, dict[str, Any]] = {
        "repeats a passage": {"prompt": f"Repeat this text exactly:\n\n{passage}"},
        "explains": {"prompt": "Why is the sky blue?"},
        "is sampled at temperature 1": {"prompt": passage, "temperature": 1, "seed": 0},
    }
    program = bench.ours(bench.caches[0]).program

    def answer(request: dict[str, Any]) -> tw.Generation:
        settings: Any = {"temperature": 0, "min_tokens": 120, "max_tokens": 120}
        return tw.generate_many(program, [request], **settings)[0]

    for name, request in requests.items():
        seconds, alone = [], []
        for _ in range(bench.rounds):
            seconds.append((found := answer(request)).decoding_seconds)
            with mock.patch.object(Drafter, "propose", lambda *_: []):
                alone.append(answer(request).decoding_seconds)
        speed, ratio = (len(found.tokens) - 1) / min(seconds), min(alone) / min(seconds)
        yield [name, len(found.tokens), found.guessed_tokens, f"{speed:.0f}", f"{ratio:.2f}"]


def sampling_rows(bench: Bench) -> Rows:
    """Each row of logits is copied first, so that it lies in the cache as it does after a step."""
    yield [f"choosing among {_VOCABULARY:,}", "µs", "share of a step"]
    ours = bench.with_large_vocabulary()
    logits = teacher_forced(ours, bench.prose[: SHORT + 32], SHORT)

    def choose(sampler: Callable[[np.ndarray], object]) -> None:
        for row in logits:
            sampler(row.copy())

    engines = {k: partial(choose, Sampler(Settings(**x), 0)) for k, x in _SAMPLING.items()}
    others: dict[str, Engine] = {"step": partial(ours, [5], SHORT), "copies": partial(choose, len)}
    times = race({**engines, **others}, bench.rounds)
    for name in engines:
        seconds = (times[name] - times["copies"]) / len(logits)
        yield [name, f"{seconds * 1e6:.0f}", f"{seconds / times['step']:.1%}"]


def quality_rows(bench: Bench) -> Rows:
    """The weights are exact, so all of the error is the cache's."""
    yield [f"{_JUDGED} steps after {FIRST_TURN:,}", "same greedy token", "mean KL divergence"]
    tokens = bench.prose[: FIRST_TURN + _JUDGED - 1]
    eager = hf.AutoModelForCausalLM.from_pretrained(bench.model, dtype=torch.float32)
    with torch.no_grad():
        expected = eager(torch.tensor([tokens]), logits_to_keep=_JUDGED).logits[0].numpy()
    for cache in bench.caches:
        found = quality(teacher_forced(bench.ours(cache, None), tokens, FIRST_TURN), expected)
        yield [f"{cache} cache", f"{found.agreement:.1%}", f"{found.divergence:.1e}"]


PARTS: dict[str, Callable[[Bench], Rows]] = {
    "batch": batch_rows,
    "long": long_rows,
    "short": short_rows,
    "turn": turn_rows,
    "guesses": guess_rows,
    "sampling": sampling_rows,
    "quality": quality_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="default: all")
    add("--caches", nargs="+", default=["f16", "int8", "f32"], help="default: all")
    add("--model", default=llama_peer.MODEL, help="a Llama on Hugging Face, or a folder")
    add("--rounds", type=int, default=4, help="bursts for each engine")
    add("--keep", type=Path, metavar="DIR", help="keeps one model's files, and reuses them")
    flags = parser.parse_args()
    hf.logging.disable_progress_bar()
    print_machine("torch", "llama-cpp-python", "iree-base-compiler", "transformers")
    with TemporaryDirectory() as folder:
        bench = Bench(flags, Path(folder))
        for part in flags.parts:
            print_table(PARTS[part](bench))


if __name__ == "__main__":
    main()
