"""The formats in which `transcribe` writes a recording's text."""

import html
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilewright_runtime import Error, Segment
from tilewright_runtime.command.outputs import Kind


@dataclass(frozen=True)
class Piece:
    segment: Segment
    language: str | None
    done: float
    """The share of the recording that has been transcribed."""


@dataclass(frozen=True)
class Format:
    kind: Kind
    write: Callable[[Iterator[Piece], Path, str], Iterator[str]]
    """Takes the pieces, their recording and a title. Yields nothing before the first has come."""
    has_times: bool = True
    holds_several: bool = True
    """Whether one file can hold several recordings."""


def _as_text(pieces: Iterator[Piece], _sound: Path, title: str) -> Iterator[str]:
    first = next(pieces, None)
    yield title + (first.segment.text.lstrip() if first else "")
    try:
        yield from (each.segment.text for each in pieces)
    except Error:  # the next recording still starts a line
        yield "\n"
        raise
    yield "\n"


def _as_srt(pieces: Iterator[Piece], _sound: Path, _title: str) -> Iterator[str]:
    for number, (times, text) in enumerate(_cues(pieces, ","), 1):
        yield f"{number}\n{times}\n{text.replace('-->', '->')}\n\n"


def _as_vtt(pieces: Iterator[Piece], _sound: Path, _title: str) -> Iterator[str]:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(pieces, "."))
    yield "WEBVTT\n\n" + next(cues, "")
    yield from cues


def _cues(pieces: Iterator[Piece], point: str) -> Iterator[tuple[str, str]]:
    """Yields each subtitle's line of times and its line of text."""

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    for each in (piece.segment for piece in pieces):
        if text := " ".join(each.text.split()):
            yield f"{clock(each.start)} --> {clock(each.end)}", text


def _as_json(pieces: Iterator[Piece], sound: Path, _title: str) -> Iterator[str]:
    found = list(pieces)
    record = {
        "file": str(sound),
        "language": found[0].language if found else None,
        "text": "".join(each.segment.text for each in found).strip(),
        "segments": [
            {"start": x.segment.start, "end": x.segment.end, "text": x.segment.text.strip()}
            for x in found
        ],
    }
    yield json.dumps(record, ensure_ascii=False) + "\n"


FORMATS = {
    "text": Format(Kind("plain text", (".txt",), rb"[^\0]*\Z"), _as_text, has_times=False),
    "srt": Format(Kind("SRT", (".srt",), rb"\s*\d+\s+[\d:,]+ -->"), _as_srt, holds_several=False),
    "vtt": Format(Kind("WebVTT", (".vtt",), rb"WEBVTT"), _as_vtt, holds_several=False),
    "json": Format(Kind("a transcript in JSON", (".json", ".jsonl"), rb'\{"file": '), _as_json),
}
