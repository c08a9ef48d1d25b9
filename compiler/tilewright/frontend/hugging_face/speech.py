"""Reads how a recognizer of Whisper's kind hears a recording, and what its special tokens mean."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
import transformers as hf
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tilewright.frontend.entries import Entry
from tilewright.frontend.export import summary
from tilewright.frontend.hugging_face.checkpoints import Checkpoint
from tilewright_runtime import CompileError, UsageError
from tilewright_runtime.tasks.speech.description import Spectrogram, Speech, Thresholds
from tilewright_runtime.tasks.speech.features import SILENCE, Features
from tilewright_runtime.tasks.speech.sound import Sound
from tilewright_runtime.tasks.transcribe import checked_choices

_NEEDED = ("sampling_rate", "n_fft", "hop_length", "nb_max_frames", "mel_filters")
_ROUNDING = 1e-3


def extractor_of(checkpoint: Checkpoint) -> Any:
    """Returns the feature extractor, or refuses one whose features we cannot compute."""
    name = checkpoint.name
    try:
        extractor = hf.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = summary(error)
        raise CompileError(
            f"cannot read the preprocessor_config.json of {name}: {reason}"
        ) from error
    if not all(hasattr(extractor, each) for each in _NEEDED) or not _hears_alike(extractor):
        raise _refusal(name, "its features are not a log-mel spectrogram like Whisper's")
    return extractor


def example(extractor: Any) -> torch.Tensor:
    rate = extractor.sampling_rate
    return extractor(_noise(rate), sampling_rate=rate, return_tensors="pt").input_features


def describe(name: str, model: Any, extractor: Any, rows: int) -> Speech:
    """Reads the recognizer's settings. The encoder makes so many rows, each with a timestamp."""
    settings = vars(model.generation_config)
    if settings.get("no_timestamps_token_id") is None:
        raise _refusal(name, "its generation_config.json has no no_timestamps_token_id")
    languages = {x.strip("<|>"): token for x, token in (settings.get("lang_to_id") or {}).items()}
    stated = {x.name: settings.get(f"{x.name}_threshold") for x in fields(Thresholds)}
    try:
        speech = Speech(
            _spectrogram(extractor),
            settings["no_timestamps_token_id"],
            extractor.nb_max_frames // rows,
            settings.get("max_initial_timestamp_index"),
            languages,
            {x: code for x, code in TO_LANGUAGE_CODE.items() if code in (languages or ["en"])},
            settings.get("task_to_id") or {},
            has_timestamps=bool(settings.get("return_timestamps")),
            thresholds=Thresholds(**{key: float(x) for key, x in stated.items() if x is not None}),
        )
        return _with_choices(speech, settings, model.config)
    except (UsageError, ValueError, TypeError) as error:
        raise _refusal(name, f"in its generation_config.json, {error}") from error


def _with_choices(speech: Speech, settings: Mapping[str, Any], config: Any) -> Speech:
    """Adds the stated language and task. The older forced tokens count if neither is stated."""
    language, task = settings.get("language"), settings.get("task")
    forced = settings.get("forced_decoder_ids")
    forced = getattr(config, "forced_decoder_ids", None) if forced is None else forced
    if language is None and task is None and forced:
        tokens = {token for _, token in forced}
        known = {None, speech.no_timestamps, *speech.languages.values(), *speech.tasks.values()}
        if tokens - known:
            raise ValueError(f"forced_decoder_ids has the token {min(tokens - known)}")
        language, task = (
            next((key for key, token in each.items() if token in tokens), None)
            for each in (speech.languages, speech.tasks)
        )
    if task not in (None, "transcribe", *speech.tasks):
        raise ValueError(f"the task {task!r} is unknown")
    code, _ = checked_choices(speech, language and str(language).strip("<|>"), translate=False)
    return replace(speech, language=code, task=task or speech.task)


def spectrogram_entry(extractor: Any) -> Entry:
    samples = torch.zeros(extractor.n_fft + 2 * extractor.hop_length)
    return Entry(LogMels(extractor), (samples,), None, ({0: torch.export.Dim.DYNAMIC},))


class LogMels(torch.nn.Module):
    """Turns samples into each frame's log10 mel bands. The runtime pads, and sets the floor."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop, self.window = extractor.hop_length, torch.hann_window(extractor.n_fft)
        # Each band covers a few neighbouring frequencies. As a matmul, `precision` would round it.
        filters = torch.from_numpy(extractor.mel_filters.T).float()
        self.weights, self.bins = filters.topk(int(filters.count_nonzero(1).max()))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        spectrum = torch.fft.rfft(samples.unfold(0, len(self.window), self.hop) * self.window)
        powers = spectrum.real**2 + spectrum.imag**2
        return (powers[:, self.bins] * self.weights).sum(-1).clamp(min=SILENCE).log10()


def _spectrogram(extractor: Any) -> Spectrogram:
    rate, size, hop, frames = (getattr(extractor, each) for each in _NEEDED[:-1])
    return Spectrogram(rate, size, hop, frames, bands=extractor.mel_filters.shape[1])


def eager_features(sound: Sound, extractor: Any) -> Features:
    module = LogMels(extractor)
    return Features(sound, _spectrogram(extractor), lambda x: module(torch.tensor(x)).numpy())


def _hears_alike(extractor: Any) -> bool:
    sound = Sound(_noise(rate := extractor.sampling_rate), rate)
    ours, theirs = eager_features(sound, extractor).window(0), example(extractor).numpy()
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() < _ROUNDING)


def _noise(rate: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, rate // 4).astype(np.float32)


def _refusal(name: str, reason: str) -> CompileError:
    return CompileError(
        f"transcribe cannot run {name}: {reason}. Give --input to compile its forward pass"
    )
