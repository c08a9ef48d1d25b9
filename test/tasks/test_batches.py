"""The files that `embed` and `transcribe` read and write: nothing is lost, and batches go on."""

import fcntl
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

import tilewright as tw
from checkpoints import LIMIT, RATE, chirp, texts
from tilewright_runtime.command import embed, transcribe
from tilewright_runtime.command.transcripts import FORMATS, Piece

pytestmark = pytest.mark.slow


def files():
    return {str(each): each.read_bytes() for each in Path().rglob("*") if each.is_file()}


@pytest.fixture
def sounds(tilewright):
    for name, seconds in (("a.flac", 1), ("b.flac", 5), ("c.flac", 1.5)):
        soundfile.write(name, chirp(seconds), RATE)
    return "a.flac", "b.flac", "c.flac"


@pytest.fixture
def interrupting(monkeypatch):
    """Makes a verb's work count its calls, and raise Ctrl-C in one of them."""

    def patch(module, name, fatal):
        own, calls = getattr(module, name), []

        def counted(*arguments):
            calls.append(arguments)
            if len(calls) == fatal:
                raise KeyboardInterrupt
            return own(*arguments)

        monkeypatch.setattr(module, name, counted)
        return calls

    return patch


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["-o", "a.txt", "b.txt"], "will not overwrite a.txt, which is not a numpy array"),
        (["b.txt", "-o", "bare"], "will not overwrite bare"),
        (["b.txt", "-o", "v.csv"], "has the suffix .npy"),
        (["b.txt", "-o", "run.2027/"], "it is a folder"),
    ],
)
def test_embed_writes_only_an_array(bert, tilewright, words, reason):
    for name in ("a.txt", "b.txt", "bare"):
        Path(name).write_text("the sky\n")
    before = files()
    assert reason in tilewright("embed", bert.file, *words, status=2).err
    assert files() == before


def test_embed_reads_its_input_and_does_not_overwrite_it(bert, tmp_path):
    def run(output):
        with source.open() as given:
            words = ["-m", "tilewright_tools", "embed", bert.file, "-", "-o", output]
            return subprocess.run([sys.executable, *words], stdin=given).returncode

    (source := tmp_path / "f").write_text("the sky\n")
    assert (run(source), source.read_text(), run(tmp_path / "v.npy")) == (2, "the sky\n", 0)
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), tw.embed(bert.program, ["the sky"]))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["-o", "a.flac", "b.flac"], "a transcript has the suffix .txt, .srt, .vtt"),
        (["b.flac", "-o", "bare"], "will not overwrite bare, which is not plain text"),
        (["b.flac", "-o", "notes.json"], "will not overwrite notes.json"),
        (["b.flac", "-o", "run.2027"], "a folder ends in a slash"),
    ],
)
def test_transcribe_writes_only_a_transcript(whisper, tilewright, sounds, words, reason):
    Path("bare").write_bytes(Path("a.flac").read_bytes())
    Path("notes.json").write_text('{"mine": 1}')
    before = files()
    assert reason in tilewright("transcribe", whisper.file, *words, status=2).err
    assert files() == before


def test_the_suffix_chooses_the_format_and_a_slash_a_folder(whisper, tilewright, sounds):
    for output in ("talk.vtt", "talk.srt", "talk.vtt", "talk.srt", "run.2027/"):
        tilewright("transcribe", whisper.file, "b.flac", "-o", output)
    vtt, srt = (Path(f"talk.{each}").read_text() for each in ("vtt", "srt"))
    assert vtt.startswith("WEBVTT\n\n00:00:0") and vtt.count(" --> ") == srt.count(" --> ") > 1
    assert os.listdir("run.2027") == ["b.txt"]


def test_the_text_of_a_cue_stays_text():
    piece = Piece(tw.Segment(1.5, 3661.25, " <b>A & B</b>\n\n--> c", []), "en", 1)
    cue = "00:00:01.500 --> 01:01:01.250\n&lt;b&gt;A &amp; B&lt;/b&gt; --&gt; c\n\n"
    assert "".join(FORMATS["vtt"].write(iter([piece]), Path(), "")) == "WEBVTT\n\n" + cue


def test_a_run_with_a_failure_keeps_the_earlier_file(bert, tilewright):
    for name, text in (("a.txt", "the sky"), ("b.txt", "the sun\nthe air")):
        Path(name).write_text(text)
    tilewright("embed", bert.file, "a.txt", "b.txt", "-o", "v.npy")
    earlier = Path("v.npy").read_bytes()
    errors = tilewright("embed", bert.file, "a.txt", "typo.txt", "-o", "v.npy", status=1).err
    assert "v.npy stays as it was; this run is in v.npy.partial" in errors
    assert Path("v.npy").read_bytes() == earlier and len(np.load("v.npy.partial")) == 1
    Path("v.npy").chmod(0o600)
    tilewright("embed", bert.file, "b.txt", "-o", "v.npy")
    assert sorted(files()) == ["a.txt", "b.txt", "v.npy"] and len(np.load("v.npy")) == 2
    assert Path("v.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("flags", "first", "calls"),
    [([], "the sky", 3 + 2), ([], "another", 3 + 3), (["--prompt=a"], "the sky", 3 + 4)],
    ids=["same", "changed text", "changed option"],
)
def test_embed_goes_on_with_what_still_holds(bert, tilewright, interrupting, flags, first, calls):
    given, seen = texts(900), interrupting(embed, "_embed", fatal=3)
    Path("a.txt").write_text("\n".join(["the sky", *given]))
    tilewright("embed", bert.file, "a.txt", "-o", "v.npy", status=130)
    assert len(np.load("v.npy")) == 512
    with open(".v.npy.progress", "ab") as journal:
        journal.write(b"a record that a crash has torn" * 9)
    Path("a.txt").write_text("\n".join([first, *given]))
    tilewright("embed", bert.file, "a.txt", "-o", "v.npy", *flags)
    expected = tw.embed(bert.program, [first, *given], prompt="a" if flags else None)
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)
    assert (len(seen), sorted(files())) == (calls, ["a.txt", "v.npy"])


@pytest.mark.parametrize("output", ["all.json", "folder/"])
def test_transcribe_goes_on_where_it_stopped(whisper, tilewright, sounds, interrupting, output):
    tilewright("transcribe", whisper.file, *sounds, "-o", output)
    expected, seen = files(), interrupting(transcribe, "_transcribe", fatal=3)
    tilewright("transcribe", whisper.file, *sounds, "-o", output, status=130)
    assert expected.items() <= files().items()
    tilewright("transcribe", whisper.file, *sounds, "-o", output)
    assert (files(), [str(each[-1]) for each in seen]) == (expected, [*sounds, "c.flac"])


def test_two_runs_do_not_write_one_output(bert, tilewright):
    Path("a.txt").write_text("the sky")
    with open(".v.npy.progress", "w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        errors = tilewright("embed", bert.file, "a.txt", "-o", "v.npy", status=2).err
    assert "another run is writing v.npy" in errors


@pytest.mark.parametrize(
    ("contents", "status", "message"),
    [
        (b"a\r\nb\r\n \r\nc\r\n\r\nd", 0, "a.txt:3 is blank and gets no row, so rows and lines"),
        (b"a\nb\n\n\n", 0, ""),
        ("a\nb".encode("utf-16-le"), 1, "not UTF-8 text, since line 1 has the byte 0x00"),
        ("a\nb\ncafé".encode("latin-1"), 1, "not UTF-8 text, since line 3 has the byte 0xe9"),
    ],
)
def test_a_line_without_a_row_is_named(bert, tilewright, contents, status, message):
    Path("a.txt").write_bytes(contents)
    errors = tilewright("embed", bert.file, "a.txt", "-o", "v.npy", status=status).err
    assert message in errors and bool(message) == bool(errors)


def test_a_huge_line_is_cut_before_it_is_tokenized(bert, tmp_path):
    (tmp_path / "a.txt").write_text("the sun\n" + "the sky " * 6_000_000 + "\nthe air")
    words = ["-m", "tilewright_tools", "embed", bert.file, "a.txt", "-o", "v.npy", "--threads=1"]
    capped = ["sh", "-c", 'ulimit -d 1000000; exec "$@"', "-", sys.executable, *words]
    done = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True)
    assert f"a.txt:2 is cut at the limit of {LIMIT} tokens" in done.stderr
    expected = bert.reference.encode(["the sun", "the sky " * 999, "the air"])
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-5)


def test_a_large_file_is_streamed(bert, tilewright, monkeypatch):
    def zeros(_prompt, _program, lines):
        yield embed._Rows(bytes(24 * 4 * len(lines)), [])

    monkeypatch.setattr(embed, "_embed", zeros)
    Path("a.txt").write_text(("the sky " * 25 + "\n") * 200_000)
    tracemalloc.start()
    tilewright("embed", bert.file, "a.txt", "-o", "v.npy")
    (_, peak), _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert len(np.load("v.npy")) == 200_000 and peak < Path("a.txt").stat().st_size / 3
