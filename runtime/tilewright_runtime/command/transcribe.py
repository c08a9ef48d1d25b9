"""`tilewright transcribe`: recordings in, and their text out, in one file or in a file for each."""

import argparse
import io
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tilewright_runtime import Error, Program, UsageError, transcribe
from tilewright_runtime.command.batches import progress, report
from tilewright_runtime.command.flags import add_program, add_threads, load_program
from tilewright_runtime.command.journal import open_journal
from tilewright_runtime.command.outputs import Output, checked_output, names_folder
from tilewright_runtime.command.transcripts import FORMATS, Format, Piece
from tilewright_runtime.command.workers import WorkerDied, Workers, add_ray
from tilewright_runtime.tasks.common import read_settings
from tilewright_runtime.tasks.speech.description import SPEECH, Speech
from tilewright_runtime.tasks.speech.sound_files import KINDS
from tilewright_runtime.tasks.table import require_task
from tilewright_runtime.tasks.transcribe import checked_choices

_BY_SUFFIX = {suffix: each for each in FORMATS.values() for suffix in each.kind.suffixes}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("sounds", nargs="+", type=Path, metavar="SOUND", help=f"{KINDS} files")
    add("--language", help="its code or its name; default: the checkpoint's, or else detected")
    add("--translate", action="store_true", help="write English, whatever the language")
    add(
        "--format",
        type=str.lower,
        choices=FORMATS,
        help="a line of text, subtitles, or a line of JSON for each; default: by -o, or text",
    )
    add("-o", "--output", help="a file for all, or a folder for a file of each, as in texts/")
    add_threads(parser)
    add_ray(parser)


def run(args: argparse.Namespace) -> None:
    program = load_program(args)
    require_task(program, "transcribe")
    checked_choices(
        read_settings(program.attachments, SPEECH, Speech), args.language, args.translate
    )
    (form, files), failed = _plan(args), 0
    options = args.language, args.translate, form.has_times
    # A Ray worker has another current folder.
    items = ((_identity(x), x.absolute() if args.ray else x) for x in args.sounds)
    with (
        closing(Workers(program, args)) as workers,
        open_journal(args.output and Path(args.output), program, options) as journal,
        progress(len(args.sounds), "file", "transcribe") as bar,
    ):
        compute = partial(workers.results, partial(_transcribe, *options))
        results = enumerate(journal.resumed(items, compute, Piece))
        for path, count in files:
            with Output(path, journal, "transcribe") if path else nullcontext() as output:
                for number, (_, pieces) in islice(results, count):
                    title = f"{args.sounds[number]}: " * (count > 1)
                    texts = form.write(_shown(pieces, bar, number), args.sounds[number], title)
                    failed += not _write(texts, args.sounds[number], output, bar)
                    bar.update(number + 1 - bar.n)
    if failed:
        raise Error(f"{failed} of {len(args.sounds)} recordings could not be transcribed")


def _plan(args: argparse.Namespace) -> tuple[Format, Sequence[tuple[Path | None, int]]]:
    """Returns the format, and each file with its number of recordings. None is standard output."""
    name, sounds = args.output, args.sounds
    suffix = Path(name or "").suffix.lower()
    if name and (names_folder(name) or not (suffix or os.path.exists(name))):
        form = FORMATS[args.format or "text"]
        names = [os.path.join(name, each.stem + form.kind.suffixes[0]) for each in sounds]
        if twice := [each for each, count in Counter(names).items() if count > 1]:
            raise UsageError(f"two recordings would both be written to {twice[0]}; rename one")
        os.makedirs(name, exist_ok=True)
        pairs = zip(names, sounds, strict=True)
        return form, [(checked_output(x, form.kind, (y, args.program)), 1) for x, y in pairs]
    if suffix and suffix not in _BY_SUFFIX:
        raise UsageError(
            f"cannot write {name}: a transcript has the suffix {', '.join(_BY_SUFFIX)}, "
            "and a folder ends in a slash"
        )
    form = FORMATS[args.format] if args.format else _BY_SUFFIX.get(suffix, FORMATS["text"])
    if len(sounds) > 1 and not form.holds_several:
        raise UsageError("each recording needs its own subtitles; name a folder with -o")
    kind = replace(form.kind, suffixes=tuple(_BY_SUFFIX))  # --format overrides the suffix
    path = checked_output(name, kind, (args.program, *sounds)) if name else None
    return form, [(path, len(sounds))]


def _identity(sound: Path) -> object:
    """Returns what tells a recording from others, and from its own earlier contents."""
    with suppress(OSError):
        status = sound.stat()
        return sound.absolute(), status.st_size, status.st_mtime_ns
    return sound


def _write(texts: Iterator[str], sound: Path, output: Output | None, bar: Any) -> bool:
    """Writes one recording's text as it comes. Returns False once it has reported a failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the locale cannot spell
    try:
        for text in chain(texts, [""]):  # silence, too, gets its file
            if output:
                output.write(text, "surrogateescape")
            else:
                with bar.external_write_mode(sys.stdout):
                    print(text, end="", flush=True)
    except Error as error:
        report(
            "transcribe", "error", f"{sound}: " * isinstance(error, WorkerDied) + str(error), bar
        )
        if output:
            output.has_failures = True
        return False
    return True


def _transcribe(
    language: str | None, translate: bool, has_times: bool, program: Program, sound: Path
) -> Iterator[Piece]:
    running = transcribe(program, sound, language, translate=translate, timestamps=has_times)
    for segment in running.segments():
        yield Piece(segment, running.language, running.seconds_done / running.seconds)


def _shown(pieces: Iterable[Piece], bar: Any, number: int) -> Iterator[Piece]:
    for piece in pieces:
        bar.update(round(number + piece.done, 2) - bar.n)
        yield piece
