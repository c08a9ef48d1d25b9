"""`transcribe` with whisper-tiny on speech from espeak-ng: noise, silence and stated settings."""

import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import pytest
import transformers as hf

import tilewright as tw
from recordings import RATE, SENTENCES, noisy, pink_noise, spoken, word_error_rate
from tilewright.frontend.hugging_face import speech
from tilewright.frontend.hugging_face.generation_config import read_settings
from tilewright_runtime.tasks.speech import windows
from tilewright_runtime.tasks.text.description import Description

NAME = "openai/whisper-tiny"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is missing"),
]


@pytest.fixture(scope="module")
def real(made_once):
    try:
        processor = hf.AutoProcessor.from_pretrained(NAME)
        model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    file = made_once("real", lambda x: tw.compile(f"hf:{NAME}").save(x / "w.vmfb")) / "w.vmfb"
    return SimpleNamespace(program=tw.load(file), file=file, model=model, processor=processor)


def heard(real, samples, config=None):
    long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    features = real.processor(samples, sampling_rate=RATE, return_tensors="pt", **long)
    tokens = real.model.generate(**features, generation_config=config, return_timestamps=bool(long))
    return real.processor.decode(tokens[0], skip_special_tokens=True)


def stating(real, **settings):
    """Returns the program as if its checkpoint had these settings, and the changed settings."""
    config = hf.GenerationConfig(**real.model.generation_config.to_diff_dict() | settings)
    program, model = tw.load(real.file), SimpleNamespace(generation_config=config, config=None)
    defaults, _ = read_settings(config, has_tokenizer=True, has_encoder=True, is_speech=True)
    own = speech.describe(NAME, model, real.processor.feature_extractor, 1500)
    description = replace(Description.from_attachments(program.attachments), defaults=defaults)
    program.attachments = description.to_attachments() | {"speech.json": msgspec.json.encode(own)}
    return program, config


@pytest.mark.parametrize("count", [1, 10])
def test_clean_speech_gets_the_text_of_transformers(real, count):
    samples = np.concatenate([np.pad(spoken(each), RATE // 2) for each in SENTENCES[:count]])
    assert "".join(tw.transcribe(real.program, samples)) == heard(real, samples)


def test_the_windows_of_a_long_recording_share_their_steps(real):
    said = [*SENTENCES, *SENTENCES, *SENTENCES[:3]]
    sounds = [np.pad(spoken(each), RATE // 8) for each in said]
    with tw.trace() as trace:
        segments = list(tw.transcribe(real.program, np.concatenate(sounds), "en").segments())
    assert word_error_rate(["".join(each.text for each in segments)], [" ".join(said)]) < 0.2
    times = [time for each in segments for time in (each.start, each.end)]
    assert times == sorted(times) and times[-1] == pytest.approx(
        sum(map(len, sounds)) / RATE, abs=2
    )
    steps = sum(x.command.name == "END" and x.name.endswith("decode") for x in trace.events)
    assert steps < sum(len(each.tokens) for each in segments) / 2


@pytest.mark.parametrize("number", [0, 1])
def test_sentences_in_minutes_of_noise_are_found_and_no_others(real, number):
    recording = noisy(number, level=0.005)
    transcription = tw.transcribe(real.program, recording.samples, "en")
    segments = list(transcription.segments())
    assert word_error_rate(["".join(x.text for x in segments)], [recording.text]) < 0.2
    for each in segments:
        assert each.start < each.end
        for time in (each.start, each.end):
            assert any(start - 2 < time < end + 2 for start, end in recording.times)
    assert transcription.seconds_done == transcription.seconds == 180


@pytest.mark.parametrize("seconds", [0.05, 5, 70])
def test_silence_and_steady_sounds_give_no_text(real, seconds):
    time = np.arange(int(seconds * RATE)) / RATE
    for samples in (0 * time, pink_noise(seconds, 0.05), np.sin(314 * time) / 3):
        assert list(tw.transcribe(real.program, samples)) == []


def test_the_model_judges_what_the_voice_filter_lets_through(real):
    time = np.arange(70 * RATE) / RATE
    tune = np.sin(2 * np.pi * time * 220 * 2 ** ((time * 3).astype(int) * 5 % 12 / 12)) / 5
    with tw.trace() as trace:
        assert list(tw.transcribe(real.program, tune, "en")) == []
    assert any("decode" in each.name for each in trace.events)


@pytest.mark.parametrize("fault", ["repeats", "unsure"])
def test_a_text_that_repeats_or_is_unsure_is_decoded_again(real, fault, monkeypatch):
    def faulty(start, rules, own=windows._attempt):
        tokens, total = yield from own(start, rules)
        if rules.settings.temperature:
            return tokens, total
        return (tokens * 9, total) if fault == "repeats" else (tokens[:2], -4.0)

    monkeypatch.setattr(windows, "_attempt", faulty)
    text = "".join(tw.transcribe(real.program, spoken(SENTENCES[3])))
    assert word_error_rate([text], [SENTENCES[3]]) < 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "french", "task": "transcribe", "forced_decoder_ids": None},
        {"language": "<|de|>", "task": "translate"},
        {"forced_decoder_ids": [[1, 50261], [2, 50358], [3, 50363]]},
        {"num_beams": 4},
        {"max_new_tokens": 3},
        {"max_length": 5},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_checkpoints_settings_are_followed(real, settings):
    samples = spoken("Der Zug kam heute wieder viel zu spät am Bahnhof an.", "de", speed=230)
    # A text in the wrong language is unsure, and transformers decodes none again by default.
    program, config = stating(real, **settings, logprob_threshold=-99.0)
    config.logprob_threshold = None
    expected = heard(real, samples, config)
    assert "".join(tw.transcribe(program, samples)) == expected
    assert expected != "".join(tw.transcribe(real.program, samples))


def test_a_checkpoint_may_ask_for_timestamps(real):
    samples = np.concatenate([np.pad(spoken(each), RATE // 2) for each in SENTENCES[:2]])
    timed, plain = (
        list(tw.transcribe(real.program, samples, timestamps=x).segments()) for x in (True, False)
    )
    program, _ = stating(real, return_timestamps=True)
    assert list(tw.transcribe(program, samples).segments()) == timed != plain


@pytest.mark.parametrize(
    ("settings", "attempts", "has_text"),
    [
        ({}, 1, True),
        ({"compression_ratio_threshold": 0.1}, 6, True),
        ({"logprob_threshold": 0.0, "no_speech_threshold": 0.0}, 1, False),
    ],
)
def test_a_checkpoint_may_state_its_thresholds(real, settings, attempts, has_text):
    program, _ = stating(real, **settings)
    with mock.patch.object(windows, "_attempt", wraps=windows._attempt) as attempt:
        text = "".join(tw.transcribe(program, spoken(SENTENCES[3])))
    assert (attempt.call_count, bool(text)) == (attempts, has_text)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"language": "elvish"}, "knows no language 'elvish'"),
        ({"task": "sing"}, "the task 'sing' is unknown"),
        ({"forced_decoder_ids": [[1, 50259], [2, 77]]}, "forced_decoder_ids has the token 77"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(real, settings, reason):
    with pytest.raises(tw.CompileError, match=reason):
        stating(real, **settings)
