"""A file's sound is read to its real end, whatever its header says."""

import io
import struct

import av
import numpy as np
import pytest

import tilewright as tw
from checkpoints import RATE, chirp
from tilewright_runtime.tasks.speech.sound import Sound


def encoded(container, codec, seconds=6, rate=RATE, layout="mono", **options):
    with av.open(stored := io.BytesIO(), "w", container, options=options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(chirp(seconds, rate)[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode()])
    return stored.getvalue()


def mp3(seconds, **options):
    return encoded("mp3", "libmp3lame", seconds, **options)


def wav_that_states(length):
    whole = encoded("wav", "pcm_s16le")
    head, _, rest = whole.partition(b"data")
    sizes = [struct.pack("<I", each) for each in (length + len(head), length)]
    return b"RIFF" + sizes[0] + head[8:] + b"data" + sizes[1] + rest[4:]


def read(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    return np.concatenate(list(Sound(tmp_path / name, RATE).blocks()))


FILES = {
    "no length.mp3": lambda: mp3(6, write_xing="0"),
    "joined.mp3": lambda: mp3(3) * 2,
    "two kinds.mp3": lambda: mp3(3, rate=44100) + mp3(3, layout="stereo"),
    "joined.ogg": lambda: encoded("ogg", "libopus", 3) + encoded("ogg", "libopus", 3),
    "no length.wav": lambda: wav_that_states(0),
    "first length.wav": lambda: wav_that_states(3200),
    "phone.m4a": lambda: encoded("ipod", "aac", rate=44100),
    "meeting.mp4": lambda: encoded("mp4", "aac", rate=48000, layout="stereo"),
    "browser.webm": lambda: encoded("webm", "libopus", rate=48000, live="1"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_all_of_the_sound_is_read(tmp_path, name):
    samples = read(tmp_path, name, FILES[name]())
    assert len(samples) / RATE == pytest.approx(6, abs=0.2)
    assert samples[-RATE:].std() > 0.05


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("ipod", "aac")])
def test_damage_is_named_and_the_rest_is_read(tmp_path, container, codec):
    contents = bytearray(encoded(container, codec))
    half, lost = len(contents) // 2, len(contents) // 10
    contents[half : half + lost] = np.random.default_rng(0).bytes(lost)
    with pytest.warns(tw.TruncationWarning, match=r"has a gap, .* first at [1-3]\.\d s"):
        assert len(read(tmp_path, "damaged", contents)) > 4 * RATE


def test_joined_mp4_files_are_refused_and_not_heard_in_part(tmp_path):
    with pytest.raises(tw.UsageError, match="it joins MP4 files"):
        read(tmp_path, "joined.m4a", encoded("ipod", "aac", 1) * 2)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read(tmp_path, "other.mp3", mp3(1))
    with pytest.raises(tw.UsageError, match=r"cannot read .*list.mp3 as WAV"):
        read(tmp_path, "list.mp3", b"ffconcat version 1.0\nfile other.mp3\n")


def test_text_with_the_suffix_of_sound_is_refused(tmp_path):
    with pytest.raises(tw.UsageError, match="it has no sound track"):
        read(tmp_path, "notes.flac", b"no sound at all")
