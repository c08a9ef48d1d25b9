"""Whole tasks in int8, from sound or text to the answer, beside CTranslate2 and ONNX Runtime."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

# First, since it turns the peers' telemetry off.
import peers

# isort: split
import ctranslate2
import faster_whisper
import numpy as np
import transformers as hf

import model_peers
import real_inputs
import recordings
import tilewright as tw
import zoo
from built_files import Files
from contests import Contest, Metric
from limits import CPUS
from results import OURS

_WHISPER, _T5 = "openai/whisper-base", "google-t5/t5-small"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SPOKEN = (
    "The weather was cold when we left the village early in the morning. We walked along the "
    "river for three hours, and then climbed the hill behind the old church. From the top we "
    "could see the whole valley, and the mountains far away."
)
_LONG_MINUTES, _NOISY_RECORDINGS = 8, 6
_TRANSLATED_ALONE, _TRANSLATED_TOGETHER, _MAX_TOKENS = 12, 48, 128
_EMBEDDED, _EMBEDDING_BATCH = 512, 32
# Rounding can send a whole sentence another way, while a wrong kernel gets nearly every word wrong.
_WORD_ERRORS = Metric(0.5, "word errors")
_COSINE_DISTANCE = Metric(0.02, "cosine distance", ".2%")

Texts = Callable[[], Sequence[str]]


def contests(case: str, files: Files) -> Iterator[Contest]:
    return CASES[case](files)


def _embedding(files: Files) -> Iterator[Contest]:
    texts, program = _sentences(3, 60)[:_EMBEDDED], _program(_MINILM, files)
    job = model_peers.Job(zoo.load("minilm"), files, dynamic_axes=(0, 1))
    session = peers.onnx_runtime(model_peers.int8_onnx_file(job))
    tokenizer = hf.AutoTokenizer.from_pretrained(_MINILM).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def pooled(encoder: peers.Call) -> np.ndarray:
        """Runs batches of texts of similar length, and returns their normalized mean states."""
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, parts = np.argsort(list(map(len, tokens))), []
        for batch in np.split(order, range(_EMBEDDING_BATCH, len(order), _EMBEDDING_BATCH)):
            ids = np.zeros((len(batch), len(tokens[batch[-1]])), np.int64)
            for row, at in zip(ids, batch, strict=True):
                row[: len(tokens[at])] = tokens[at]
            mask = (ids > 0).astype(np.int64)
            parts.append(np.einsum("btd,bt->bd", encoder(ids, mask), mask.astype(np.float32)))
        sums = np.concatenate(parts)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    @cache
    def exact() -> np.ndarray:
        return pooled(peers.onnx_runtime(model_peers.onnx_file(job, "trace")))

    engines = {OURS: partial(tw.embed, program, texts), "ONNX Runtime": partial(pooled, session)}
    yield Contest(
        f"all-MiniLM-L6-v2 embeds {len(texts)} sentences",
        engines,
        lambda name: 1 - float((engines[name]() * exact()).sum(1).mean()),
        _COSINE_DISTANCE,
    )


def _translation(files: Files) -> Iterator[Contest]:
    sentences = _sentences(8, 25)[::3][:_TRANSLATED_TOGETHER]
    prompts = [f"translate English to German: {each}" for each in sentences]
    program, tokenizer = _program(_T5, files), hf.AutoTokenizer.from_pretrained(_T5)
    backend = hf.AutoTokenizer.from_pretrained(_T5).backend_tokenizer
    peer = ctranslate2.Translator(_converted(_T5, files), intra_threads=len(CPUS))

    @cache
    def exact() -> list[str]:
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(_T5)
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        return backend.decode_batch(model.generate(**inputs, max_new_tokens=_MAX_TOKENS).tolist())

    def ours(texts: Sequence[str]) -> list[str]:
        return ["".join(x) for x in tw.generate_many(program, texts, max_tokens=_MAX_TOKENS)]

    def theirs(texts: Sequence[str], batch: int = 1) -> list[str]:
        sources = [each.tokens for each in backend.encode_batch(texts)]
        found = peer.translate_batch(
            sources, max_batch_size=batch, beam_size=1, max_decoding_length=_MAX_TOKENS
        )
        return [backend.decode(list(map(backend.token_to_id, x.hypotheses[0]))) for x in found]

    few = prompts[:_TRANSLATED_ALONE]
    yield _text_contest(
        f"t5-small translates {len(few)} sentences, one at a time",
        {
            OURS: lambda: ["".join(tw.generate(program, x, max_tokens=_MAX_TOKENS)) for x in few],
            "CTranslate2": lambda: [theirs([each])[0] for each in few],
        },
        lambda: exact()[: len(few)],
    )
    batched = {f"CTranslate2: {x} at once": partial(theirs, prompts, x) for x in (8, 16, 48)}
    title = f"t5-small translates {len(prompts)} sentences in batches"
    yield _text_contest(title, {OURS: partial(ours, prompts), **batched}, exact)


def _short_recording(files: Files) -> Iterator[Contest]:
    samples, peer = recordings.spoken(_SPOKEN, speed=160), _faster_whisper(files)
    greedy = partial(peer.transcribe, beam_size=1, temperature=0, without_timestamps=True)
    title = f"whisper-base transcribes {len(samples) / recordings.RATE:.0f} s"
    yield _transcription(title, files, [samples], [_SPOKEN], {"greedy": greedy})


def _long_recording(files: Files) -> Iterator[Contest]:
    """Races the batched pipeline with one beam, which is its fastest and what we use here too."""
    recording = recordings.continuous(_LONG_MINUTES)
    pipeline = faster_whisper.BatchedInferencePipeline(_faster_whisper(files))
    greedy = partial(pipeline.transcribe, vad_filter=True, beam_size=1)
    setups = {f"{size} windows at once": partial(greedy, batch_size=size) for size in (8, 16)}
    title = f"whisper-base transcribes {_LONG_MINUTES} minutes of speech"
    yield _transcription(title, files, [recording.samples], [recording.text], setups)


def _noisy_recordings(files: Files) -> Iterator[Contest]:
    """Leaves both engines their defaults, with which both search with five beams here."""
    made = [recordings.noisy(seed) for seed in range(_NOISY_RECORDINGS)]
    pipeline = faster_whisper.BatchedInferencePipeline(_faster_whisper(files))
    setups = {"batched": partial(pipeline.transcribe, vad_filter=True)}
    title = f"whisper-base transcribes {len(made)} noisy recordings of 3 minutes"
    yield _transcription(title, files, [x.samples for x in made], [x.text for x in made], setups)


CASES = {
    "embedding": _embedding,
    "translation": _translation,
    "short recording": _short_recording,
    "long recording": _long_recording,
    "noisy recordings": _noisy_recordings,
}


def _transcription(
    title: str,
    files: Files,
    sounds: Sequence[np.ndarray],
    said: Sequence[str],
    setups: Mapping[str, Callable[..., Any]],
) -> Contest:
    """Returns a contest against these ways to call faster-whisper's `transcribe`."""
    program = _program(_WHISPER, files)

    def theirs(transcribe: Callable[..., Any]) -> list[str]:
        return ["".join(x.text for x in transcribe(each, language="en")[0]) for each in sounds]

    engines: dict[str, Texts] = {
        OURS: lambda: ["".join(tw.transcribe(program, each, "en")) for each in sounds],
        **{f"faster-whisper: {name}": partial(theirs, each) for name, each in setups.items()},
    }
    return _text_contest(title, engines, lambda: said)


def _text_contest(title: str, engines: Mapping[str, Texts], reference: Texts) -> Contest:
    def error(name: str) -> float:
        return recordings.word_error_rate(engines[name](), reference())

    return Contest(title, engines, error, _WORD_ERRORS)


def _program(name: str, files: Files) -> tw.Program:
    return files.program(f"{name} int8", partial(tw.compile, f"hf:{name}", precision="int8"))


def _faster_whisper(files: Files) -> Any:
    folder = _converted(_WHISPER, files, ["tokenizer.json", "preprocessor_config.json"])
    return faster_whisper.WhisperModel(folder, device="cpu", cpu_threads=len(CPUS))


def _converted(name: str, files: Files, copied: Sequence[str] = ()) -> str:
    """Returns the folder of the checkpoint in CTranslate2's format, with int8 weights."""

    def write(path: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(name, copy_files=list(copied))
        converter.convert(str(path), quantization="int8")

    return str(files.other(f"{name}.ct2", write))


def _sentences(fewest: int, most: int) -> list[str]:
    """Returns the sentences of Python's reference manual that have so many words and no code."""
    text = " ".join(" ".join(real_inputs.prose(for_calibration=False)).split())
    plain = (x for x in re.split(r"(?<=\.) (?=[A-Z])", text) if not re.search(r"[=*>{_|]|--", x))
    return [each for each in dict.fromkeys(plain) if fewest <= len(each.split()) <= most]
