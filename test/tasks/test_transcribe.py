"""`transcribe`, against transformers on a tiny random Whisper whose windows have two seconds."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import checkpoints
import tilewright as tw
from checkpoints import RATE, chirp
from support import run_without_torch
from tilewright.frontend.hugging_face import speech
from tilewright_runtime.tasks.speech.sound import Sound

slow = pytest.mark.slow


@pytest.mark.parametrize("seconds", [0.001, 1.234, 29.99, 30, 30.004, 71.37])
def test_the_features_are_those_of_transformers(seconds):
    extractor, samples = hf.WhisperFeatureExtractor(), chirp(seconds)
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    expected = extractor(samples, sampling_rate=RATE, **whole).input_features[0]
    features = speech.eager_features(Sound(samples, RATE), extractor)
    for start in range(0, expected.shape[1], 1700):
        wanted = expected[:, start : start + 3000]
        padded = np.pad(wanted, ((0, 0), (0, 3000 - wanted.shape[1])))
        np.testing.assert_allclose(features.window(start)[0], padded, atol=2e-3)


def test_the_program_computes_the_spectrogram(whisper):
    module = speech.LogMels(whisper.extractor)
    for count in (len(module.window), 30_001):
        samples = torch.from_numpy(chirp(2)[:count]) + torch.randn(count) / 100
        ours = whisper.program["spectrogram"](samples)
        torch.testing.assert_close(ours, module(samples), rtol=0, atol=2e-3)


def test_a_long_file_is_streamed(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.tile(chirp(10), 60), RATE)
    extractor = hf.WhisperFeatureExtractor()
    tracemalloc.start()
    features = speech.eager_features(Sound(tmp_path / "long.wav", RATE), extractor)
    for start in range(0, features.length, 3000):
        features.forget(start)
        assert features.window(start).any()
    (_, peak), _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert features.length == 60_000 and peak < 600 * RATE * 4 / 2


@pytest.mark.parametrize(
    ("name", "rate", "channels", "error"),
    [
        ("a.WAV", 44100, 2, 1e-3),
        ("a.flac", 8000, 1, 1e-3),
        ("a.mp3", 48000, 2, 0.05),
        ("a.ogg", 22050, 6, 0.05),
    ],
)
def test_a_file_of_any_rate_and_channels_becomes_the_models_samples(
    tmp_path, name, rate, channels, error
):
    soundfile.write(tmp_path / name, chirp(12, rate)[:, None].repeat(channels, 1), rate)
    samples = np.concatenate(list(Sound(tmp_path / name, RATE).blocks()))
    assert len(samples) == 12 * RATE
    assert np.abs(samples - chirp(12))[500:-500].mean() < error


@slow
@pytest.mark.parametrize(
    ("seconds", "options"),
    [(1.3, {}), (2, {"language": "German", "timestamps": True}), (7.3, {"translate": True})],
)
def test_the_tokens_and_times_are_those_of_transformers(whisper, seconds, options):
    samples, is_long = chirp(seconds), seconds > checkpoints.WINDOW_SECONDS
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = whisper.extractor(samples, sampling_rate=RATE, return_tensors="pt", **padding)
    has_times = is_long or "timestamps" in options
    expected = whisper.model.generate(
        features.input_features,
        language=options.get("language"),
        task="translate" if "translate" in options else "transcribe",
        return_timestamps=has_times,
        return_segments=True,
    )["segments"][0]
    words = [[x for x in each["tokens"].tolist() if x < checkpoints.END] for each in expected]
    transcription = tw.transcribe(whisper.program, samples, **options)
    found = list(transcription.segments())
    assert found and [each.tokens for each in found] == list(filter(None, words))
    starts = [
        min(float(x["start"]), seconds) for x, own in zip(expected, words, strict=True) if own
    ]
    assert not has_times or [each.start for each in found] == pytest.approx(starts)
    detected = whisper.model.detect_language(features.input_features, num_segment_frames=200)
    code = "de" if "language" in options or detected == checkpoints.GERMAN else "en"
    assert transcription.language == code


def test_a_transcription_after_ctrl_c_starts_afresh(whisper, monkeypatch):
    program, run = whisper.program, whisper.program._runner.run
    expected = list(tw.transcribe(program, chirp(1)).segments())

    def interrupted(entry, *arguments):
        results = run(entry, *arguments)
        if entry == "decode":
            raise KeyboardInterrupt
        return results

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program._runner, "run", interrupted)
        list(stopped := tw.transcribe(program, chirp(1)))
    assert program.needs_reset
    with pytest.raises(tw.RunError, match="was interrupted"):
        next(stopped)
    assert list(tw.transcribe(program, chirp(1)).segments()) == expected


def test_threads_share_a_program(whisper):
    def text(seconds):
        return "".join(tw.transcribe(whisper.program, chirp(seconds)))

    lengths = [1, 4.5, 1.7, 7] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, lengths)) == list(map(text, lengths))


@slow
def test_what_is_no_sound_or_no_language_is_refused(whisper):
    assert "".join(tw.transcribe(whisper.program, np.zeros(0, "f4"))) == ""
    with pytest.raises(tw.UsageError, match="knows no language 'fr'; it has de, en"):
        tw.transcribe(whisper.program, chirp(1), "fr")
    with pytest.raises(tw.UsageError, match="one channel of float samples at 16000 Hz; got int16"):
        tw.transcribe(whisper.program, np.zeros(9, "i2"))
    with pytest.raises(tw.UsageError, match="NaN"):
        list(tw.transcribe(whisper.program, chirp(1) * np.nan))
    with pytest.raises(tw.UsageError, match="it is a speech recognizer, so use transcribe"):
        tw.generate(whisper.program, "a")


@slow
def test_the_verb_keeps_the_order_and_survives_a_bad_file(whisper, tilewright):
    for name, seconds in (("b.flac", 5), ("a.wav", 1)):
        soundfile.write(name, chirp(seconds), RATE)
    Path("broken.mp3").write_text("no sound")
    files = "b.flac", "broken.mp3", "gone.wav", "a.wav"
    failed = tilewright("transcribe", whisper.file, *files, "-o", "all.json", status=1).err
    assert "cannot read broken.mp3 as WAV" in failed and "cannot read gone.wav: No such" in failed
    records = list(map(json.loads, Path("all.json").read_text().split("\n")[:-1]))
    assert [each["file"] for each in records] == ["b.flac", "a.wav"]
    assert records[0]["text"] == "".join(tw.transcribe(whisper.program, "b.flac")).strip()

    tilewright("transcribe", whisper.file, *files, "--format", "SRT", "-o", "folder", status=1)
    assert sorted(each.name for each in Path("folder").iterdir()) == ["a.srt", "b.srt"]
    assert Path("folder/b.srt").read_text().startswith("1\n00:00:0")
    printed = tilewright("transcribe", whisper.file, "a.wav").out
    assert printed.split() == "".join(tw.transcribe(whisper.program, "a.wav")).split()
    tilewright("transcribe", whisper.file, "a.wav", "-o", "a.wav", status=2)


def test_the_verb_needs_only_the_runtime(whisper, tmp_path):
    soundfile.write(file := tmp_path / "a.wav", chirp(1), RATE)
    printed = run_without_torch("transcribe", whisper.file, file, nor=["jinja2"]).stdout.decode()
    assert printed.split() == "".join(tw.transcribe(whisper.program, file)).split()
