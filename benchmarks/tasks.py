"""Whole tasks in int8, from sound or text to the answer, beside CTranslate2 and ONNX Runtime."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# First, since it turns the peers' telemetry off.
import peers

# isort: split
import ctranslate2
import faster_whisper
import numpy as np
import onnx
import torch
import transformers as hf
from onnxruntime import quantization
from sentence_transformers import SentenceTransformer

import model_peers
import real_inputs
import recordings
import tilewright as tw
import zoo
from harness import milliseconds, print_header, print_machine, print_row, race
from limits import CPUS

_WHISPER, _T5 = "openai/whisper-base", "google-t5/t5-small"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SPOKEN = (
    "The weather was cold when we left the village early in the morning. We walked along the "
    "river for three hours, and then climbed the hill behind the old church. From the top we "
    "could see the whole valley, and the mountains far away."
)
_MAX_TOKENS = 128
_NOISY, _TRANSLATED, _EMBEDDED, _PEERS_BATCH = 24, 12, 512, 32


@dataclass(frozen=True)
class Contest:
    peer: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    exact: Any
    """The right answer, or the one that transformers or sentence-transformers gives in f32."""
    agreement: Callable[[Any, Any], float]


def whisper(folder: Path) -> Contest:
    samples = recordings.spoken(_SPOKEN, speed=160)
    program, processor = _compiled(_WHISPER, folder), hf.AutoProcessor.from_pretrained(_WHISPER)
    features = processor(samples, sampling_rate=recordings.RATE, return_tensors="pt").input_features
    tokens = hf.AutoModelForSpeechSeq2Seq.from_pretrained(_WHISPER).generate(
        features, language="en"
    )
    peer = _faster_whisper(folder)
    greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
    return Contest(
        "faster-whisper",
        lambda: ["".join(tw.transcribe(program, samples, "en"))],
        lambda: ["".join(each.text for each in peer.transcribe(samples, "en", **greedy)[0])],
        processor.batch_decode(tokens, skip_special_tokens=True),
        _same_words,
    )


def noise(folder: Path) -> Contest:
    """Long recordings of a few sentences in noise. The agreement is with what was really said."""
    made = [recordings.noisy(seed) for seed in range(_NOISY)]
    program, peer = _compiled(_WHISPER, folder), _faster_whisper(folder)

    def theirs(samples: np.ndarray) -> str:
        return "".join(each.text for each in peer.transcribe(samples, "en", vad_filter=True)[0])

    return Contest(
        "faster-whisper",
        lambda: ["".join(tw.transcribe(program, each.samples, "en")) for each in made],
        lambda: [theirs(each.samples) for each in made],
        [each.text for each in made],
        lambda texts, said: 1 - recordings.word_error_rate(texts, said),
    )


def t5(folder: Path) -> Contest:
    prompts = [f"translate English to German: {x}" for x in _sentences(8, 25)[::9][:_TRANSLATED]]
    program, tokenizer = _compiled(_T5, folder), hf.AutoTokenizer.from_pretrained(_T5)
    model, backend = hf.AutoModelForSeq2SeqLM.from_pretrained(_T5), tokenizer.backend_tokenizer
    peer = ctranslate2.Translator(_converted(_T5, folder), intra_threads=len(CPUS))

    def exact(prompt: str) -> str:
        tokens = model.generate(
            **tokenizer(prompt, return_tensors="pt"), max_new_tokens=_MAX_TOKENS
        )
        return backend.decode(tokens[0].tolist())

    def theirs(prompt: str) -> str:
        source = [backend.encode(prompt).tokens]
        (found,) = peer.translate_batch(source, beam_size=1, max_decoding_length=_MAX_TOKENS)
        return backend.decode(list(map(backend.token_to_id, found.hypotheses[0])))

    return Contest(
        "CTranslate2",
        lambda: ["".join(tw.generate(program, each, max_tokens=_MAX_TOKENS)) for each in prompts],
        lambda: list(map(theirs, prompts)),
        list(map(exact, prompts)),
        _same_words,
    )


def minilm(folder: Path) -> Contest:
    texts, program = _sentences(3, 60)[:_EMBEDDED], _compiled(_MINILM, folder)
    job = model_peers.Job(zoo.load("minilm"), folder / "onnx", dynamic_axes=(0, 1))

    def quantize(path: Path) -> None:
        """Without VNNI its products saturate, unless the weights give up a bit."""
        is_narrow, source = (
            "vnni" not in Path("/proc/cpuinfo").read_text(),
            model_peers.fused_onnx_file(job, "trace"),
        )
        hint = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source, path, per_channel=True, reduce_range=is_narrow, extra_options=hint
        )

    session = peers.onnx_runtime(job.file("int8.onnx", quantize))
    tokenizer = hf.AutoTokenizer.from_pretrained(_MINILM).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def theirs() -> np.ndarray:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, parts = np.argsort(list(map(len, tokens))), []
        for batch in np.split(order, range(_PEERS_BATCH, len(order), _PEERS_BATCH)):
            ids = np.zeros((len(batch), len(tokens[batch[-1]])), np.int64)
            for row, at in zip(ids, batch, strict=True):
                row[: len(tokens[at])] = tokens[at]
            mask = (ids > 0).astype(np.int64)
            parts.append(np.einsum("btd,bt->bd", session(ids, mask), mask.astype(np.float32)))
        sums = np.concatenate(parts)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    exact = SentenceTransformer(_MINILM).encode(texts)
    cosine = lambda a, b: float((a * b).sum(1).mean())  # noqa: E731
    return Contest("ONNX Runtime", partial(tw.embed, program, texts), theirs, exact, cosine)


TASKS = {"whisper": whisper, "noise": noise, "t5": t5, "minilm": minilm}


def _compiled(name: str, folder: Path) -> tw.Program:
    if not (path := folder / f"{Path(name).name}.vmfb").exists():
        tw.compile(f"hf:{name}", precision="int8").save(path)
    return tw.load(path)


def _faster_whisper(folder: Path) -> Any:
    files = ["tokenizer.json", "preprocessor_config.json"]
    return faster_whisper.WhisperModel(_converted(_WHISPER, folder, files), cpu_threads=len(CPUS))


def _converted(name: str, folder: Path, files: Sequence[str] = ()) -> str:
    if not (path := folder / f"{Path(name).name}.ct2").exists():
        converter = ctranslate2.converters.TransformersConverter(name, copy_files=list(files))
        converter.convert(str(path), quantization="int8")
    return str(path)


def _sentences(fewest: int, most: int) -> list[str]:
    """Returns the sentences of Python's reference manual that have so many words and no code."""
    text = " ".join(" ".join(real_inputs.prose(for_calibration=False)).split())
    plain = (x for x in re.split(r"(?<=\.) (?=[A-Z])", text) if not re.search(r"[=*>{_|]|--", x))
    return [each for each in dict.fromkeys(plain) if fewest <= len(each.split()) <= most]


def _same_words(texts: Sequence[str], exact: Sequence[str]) -> float:
    pairs = zip(texts, exact, strict=True)
    ratios = (difflib.SequenceMatcher(None, a.split(), b.split()).ratio() for a, b in pairs)
    return sum(ratios) / len(exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tasks", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}")
    add("--rounds", type=int, default=3, help="bursts for each engine")
    add("--keep", type=Path, metavar="DIR", help="keeps both sides' files here, and reuses them")
    flags = parser.parse_args()
    if unknown := set(flags.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)}; expected one of {', '.join(TASKS)}")
    print_machine("torch", "onnxruntime", "ctranslate2", "faster-whisper")
    print_header(["task", "peer", "ms", "the peer's", "our speed", "agreement", "the peer's"])
    with TemporaryDirectory() as scratch, torch.no_grad():
        (folder := flags.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in flags.tasks:
            contest = TASKS[name](folder)
            engines = {"ours": contest.ours, "theirs": contest.theirs}
            shares = [f"{contest.agreement(x(), contest.exact):.2%}" for x in engines.values()]
            ours, theirs = race(engines, flags.rounds).values()
            times = milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}"
            print_row(name, contest.peer, *times, *shares)


if __name__ == "__main__":
    main()
