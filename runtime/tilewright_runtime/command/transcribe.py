import argparse
import io
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from tilewright_runtime import Error, Program, Segment, UsageError, load, transcribe
from tilewright_runtime.artifact import SPEECH
from tilewright_runtime.command import batches
from tilewright_runtime.command.flags import (
    add_program,
    add_threads,
    check_output,
    existing_program,
)
from tilewright_runtime.speech.description import Speech
from tilewright_runtime.speech.transcription import checked_choices
from tilewright_runtime.tasks import read_settings, require_task

_SUFFIXES = {"text": ".txt", "srt": ".srt", "json": ".json"}


@dataclass(frozen=True)
class _Piece:
    segment: Segment
    language: str | None
    done: float
    """The share of its recording."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("sounds", nargs="+", type=Path, metavar="SOUND", help="WAV, FLAC, MP3 or Ogg files")
    add("--language", help="its code or its name; default: detected in each recording")
    add("--translate", action="store_true", help="write English, whatever the language")
    add(
        "--format",
        type=str.lower,
        choices=_SUFFIXES,
        help="a line of text, subtitles, or a line of JSON for each; default: by -o, or text",
    )
    add("-o", "--output", type=Path, help="a file for all, or a folder for a file of each")
    add_threads(parser)
    batches.add_ray(parser)


def run(args: argparse.Namespace) -> None:
    suffix = args.output.suffix.lower().replace(".jsonl", ".json") if args.output else ""
    form = args.format or next((name for name, x in _SUFFIXES.items() if x == suffix), "text")
    program = load(existing_program(args), args.threads, target=args.target)
    require_task(program, SPEECH)
    checked_choices(
        read_settings(program.attachments, SPEECH, Speech), args.language, args.translate
    )
    outputs, failed, opened = _outputs(args, form), 0, set[Path]()
    work = partial(_transcribe, args.language, args.translate, form != "text")
    # An actor has another current folder.
    items = [each.absolute() if args.ray else each for each in args.sounds]
    with batches.progress(len(items), "file", "transcribe") as bar:
        results = zip(
            args.sounds, outputs, batches.results(program, work, items, args), strict=True
        )
        for number, (sound, output, pieces) in enumerate(results):
            title = f"{sound}: " if len(items) > 1 and outputs[0] == outputs[-1] else ""
            try:
                texts = _WRITERS[form](_shown(pieces, bar, number), sound, title)
                first = next(texts, "")  # a recording that cannot be read leaves its file alone
                with _open(output, opened) as file:
                    for text in chain([first], texts):
                        with bar.external_write_mode(file):
                            print(text, end="", file=file, flush=True)
            except Error as error:
                batches.report("transcribe", "error", error, bar)
                failed += 1
            bar.update(number + 1 - bar.n)
    if failed:
        raise Error(f"{failed} of {len(items)} recordings could not be transcribed")


def _outputs(args: argparse.Namespace, form: str) -> list[Path | None]:
    """For each recording. None is the standard output."""
    output, sounds = args.output, args.sounds
    if output is None or not (output.is_dir() or not (output.suffix or output.exists())):
        if form == "srt" and len(sounds) > 1:
            raise UsageError("each recording needs its own subtitles; name a folder with -o")
        paths = [output] * len(sounds)
    else:
        paths = [output / (each.stem + _SUFFIXES[form]) for each in sounds]
        if twice := [path for path, count in Counter(paths).items() if count > 1]:
            raise UsageError(f"two recordings would both be written to {twice[0]}; rename one")
        output.mkdir(parents=True, exist_ok=True)
    for path, sound in zip(paths, sounds, strict=True):
        check_output(path, sound)
        check_output(path, args.program)
    return paths


def _open(path: Path | None, opened: set[Path]) -> AbstractContextManager[TextIO]:
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        return nullcontext(sys.stdout)
    mode = "a" if path in opened else "w"
    opened.add(path)
    return io.TextIOWrapper(path.open(f"{mode}b"), "utf-8", "surrogateescape")


def _transcribe(
    language: str | None, translate: bool, has_times: bool, program: Program, sound: Path
) -> Iterator[_Piece]:
    running = transcribe(program, sound, language, translate=translate, timestamps=has_times)
    for segment in running.segments():
        yield _Piece(segment, running.language, running.seconds_done / running.seconds)


def _shown(pieces: Iterable[_Piece], bar: Any, number: int) -> Iterator[_Piece]:
    for piece in pieces:
        bar.update(round(number + piece.done, 2) - bar.n)
        yield piece


def _as_text(pieces: Iterator[_Piece], _sound: Path, title: str) -> Iterator[str]:
    first = next(pieces, None)
    yield title + (first.segment.text.lstrip() if first else "")
    try:
        yield from (each.segment.text for each in pieces)
    except Error:  # the next recording still starts a line
        yield "\n"
        raise
    yield "\n"


def _as_subtitles(pieces: Iterator[_Piece], _sound: Path, _title: str) -> Iterator[str]:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"

    segments = (each.segment for each in pieces if each.segment.text.strip())
    for number, each in enumerate(segments, 1):
        text = " ".join(each.text.replace("-->", "->").split())
        yield f"{number}\n{clock(each.start)} --> {clock(each.end)}\n{text}\n\n"


def _as_json(pieces: Iterator[_Piece], sound: Path, _title: str) -> Iterator[str]:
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


_WRITERS = {"text": _as_text, "srt": _as_subtitles, "json": _as_json}
