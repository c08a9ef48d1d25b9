"""A language model with each type of weights, beside llama.cpp: speed, quality and size."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pydoc_data.topics import topics

import limits
import llama_peer
import tilewright as tw
from built_files import ROOT, Files
from contests import Contest, Limit
from decoders import DIVERGENCE, MODEL, PEER, Decoder, decode, decoder_of, divergence, tokenized
from results import OURS

_CONTEXT, _PROMPT, _STEPS = 2048, 128, 64
_PASSAGE_TOKENS, _CALIBRATION_CHARACTERS = 512, 1800
# Far more than any cache holds, so that this is the bandwidth of memory.
_STREAM_BYTES = 1 << 30
# Logits that are within 1e-3 of eager PyTorch's can have fifty times this divergence.
_EXACT = replace(DIVERGENCE, tolerance=1e-8)

CASES = {
    "int8": ("int8", "Q8_0"),
    "16 bits": (None, "f16"),
    "int4": ("int4", "Q4_0"),
    "calibrated int4": ("int4", "Q4_0"),
}
"""Our option `weights`, and llama.cpp's format of the same size."""


def contests(case: str, files: Files) -> Iterator[Contest]:
    weights, peer_format = CASES[case]
    texts = _calibration_texts() if case.startswith("calibrated") else None
    compile = partial(tw.compile, f"hf:{MODEL}", weights=weights, calibration=texts)
    path = files.compiled(f"smollm2 {case}", partial(compile, context=_CONTEXT))
    program, gguf = tw.load(path), llama_peer.gguf_file(MODEL, peer_format, files)
    peer = llama_peer.Llama(gguf, _CONTEXT)
    decoders: dict[str, Decoder] = {OURS: decoder_of(program), PEER: peer}
    *_, timed = passages = _passages()

    @cache
    def error(name: str) -> float:
        """Leaves the last passage in the cache, where the timed steps need its start."""
        return statistics.mean(divergence(decoders[name], each, _PROMPT) for each in passages)

    metric = DIVERGENCE if weights else _EXACT
    sizes = ", ".join(f"{each.stat().st_size / 1e6:.0f}" for each in (path, gguf))
    yield Contest(
        f"{case} and {peer_format}, prompt",
        {name: partial(each, timed[:_PROMPT], 0) for name, each in decoders.items()},
        error,
        metric,
        tokens=_PROMPT,
        details=lambda: {"file in MB: ours, the peer's": sizes},
    )
    bytes_read = _STEPS * sum(each.bytes for each in program.manifest.weights)
    stream = Limit(limits.read_stream(_STREAM_BYTES), bytes_read / _STREAM_BYTES)
    yield Contest(
        f"{case} and {peer_format}, decoding",
        {name: partial(decode, each, timed, _PROMPT, _STEPS) for name, each in decoders.items()},
        error,
        metric,
        tokens=_STEPS,
        limits={"the bandwidth": stream},
    )


def _passages() -> list[tuple[int, ...]]:
    """Returns the tokens of two kinds of English that every checkout has."""
    terms = (ROOT / "LICENSE").read_text().partition("1. Definitions.")[2]
    return [tokenized(text)[:_PASSAGE_TOKENS] for text in (terms, topics["execmodel"])]


def _calibration_texts() -> list[str]:
    """Returns the starts of the topics of Python's manual that share no text with the passages."""
    judged = " ".join(topics["execmodel"].split())
    texts = (" ".join(topics[name].split())[:_CALIBRATION_CHARACTERS] for name in sorted(topics))
    return [x for x in texts if len(x) == _CALIBRATION_CHARACTERS and x[-200:] not in judged]
