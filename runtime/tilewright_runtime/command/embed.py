"""`tilewright embed`: files with a text on each line in, and one array of their vectors out."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright_runtime import Error, Program, UsageError
from tilewright_runtime.command.batches import progress, report
from tilewright_runtime.command.flags import add_program, add_threads, load_program
from tilewright_runtime.command.journal import open_journal
from tilewright_runtime.command.lines import read_lines, rereadable
from tilewright_runtime.command.outputs import Kind, Output, checked_output
from tilewright_runtime.command.workers import Work, Workers, add_ray
from tilewright_runtime.tasks.embed import batched, embedder_of
from tilewright_runtime.tasks.table import require_task

_ARRAY = Kind("a numpy array", (".npy",), rb"\x93NUMPY")
# Their vectors are written together, and are what a Ray worker takes at a time.
_LINES_AT_ONCE = 256

_Lines = Sequence[tuple[str, str]]
"""Texts, each after its file and line."""


@dataclass(frozen=True)
class _Rows:
    vectors: bytes
    cut: list[int]
    """The positions of the texts that were too long."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("texts", nargs="+", type=Path, help="UTF-8 files with a text on each line; - is the input")
    add("-o", "--output", required=True, help="the .npy file, with a row for each text")
    add("--prompt", metavar="TEXT", help="goes before each text; default: the checkpoint's")
    add_threads(parser)
    add_ray(parser)


def run(args: argparse.Namespace) -> None:
    path = checked_output(args.output, _ARRAY, (args.program, *args.texts))
    program = load_program(args)
    require_task(program, "embed")
    embedder, work, failed = embedder_of(program), partial(_embed, args.prompt), list[str]()
    width = embedder.vectors(program, [], args.prompt)[0].shape[1]
    with ExitStack() as stack:
        files, total = _readable(args.texts, stack)
        workers = stack.enter_context(closing(Workers(program, args)))
        journal = stack.enter_context(open_journal(path, program, args.prompt))
        output = stack.enter_context(Output(path, journal, "embed"))
        bar = stack.enter_context(progress(total, "text", "embed"))
        texts = (
            (f"{name}:{number}", embedder.clipped(text))
            for name, source in files
            for number, text in read_lines(source, name)
        )
        items = (([text for _, text in x], x) for x in batched(texts, _LINES_AT_ONCE))
        count = _append(output.file, 0, b"", width)
        for lines, pieces in journal.resumed(items, partial(workers.results, work), _Rows):
            for own, rows in _or_singly(lines, pieces, workers, work):
                if isinstance(rows, Error):
                    report("embed", "error", f"{own[0][0]} has a row of NaNs: {rows}", bar)
                    failed.append(own[0][0])
                    rows = _Rows(np.full(width, np.nan, np.float32).tobytes(), [])
                for at in rows.cut:
                    notice = f"{own[at][0]} is cut at the limit of {embedder.limit} tokens"
                    report("embed", "notice", notice, bar)
                count = _append(output.file, count, rows.vectors, width)
            bar.update(len(lines))
        unread = len(args.texts) - len(files)
        output.has_failures = bool(unread or failed)
    print(f"{count} vectors of {width} -> {output.draft}")
    if unread:
        raise Error(f"{unread} of {len(args.texts)} files could not be read, and have no rows")
    if failed:
        raise Error(f"{len(failed)} of {count} texts could not be embedded")


def _readable(paths: Sequence[Path], stack: ExitStack) -> tuple[list[tuple[Path, Path]], int]:
    """Reads all files once, so that one with a fault gets no rows at all, and reports on them.

    Returns the name and the source of each good one, and the number of their texts.
    """
    files, total, first_blank = [], 0, None
    for name in paths:
        try:
            source, count, blank = stack.enter_context(rereadable(name)), 0, None
            for count, (number, _) in enumerate(read_lines(source, name), 1):
                blank = blank or (f"{name}:{count}" if number != count else None)
        except UsageError as error:
            report("embed", "error", error)
            continue
        files.append((name, source))
        total, first_blank = total + count, first_blank or blank
    if not files:
        raise Error("no file could be read")
    if first_blank:
        notice = "is blank and gets no row, so rows and lines differ from there on"
        report("embed", "notice", f"{first_blank} {notice}")
    return files, total


def _or_singly(
    lines: _Lines, pieces: Iterable[_Rows], workers: Workers, work: Work[_Lines, _Rows]
) -> Iterator[tuple[_Lines, _Rows | Error]]:
    """Yields the lines with their rows. If they fail together, each gets its own row or error."""
    try:
        (rows,) = pieces
    except Error as error:
        if len(lines) == 1:
            yield lines, error
            return
        singles = [[each] for each in lines]
        for single, own in zip(singles, workers.results(work, singles), strict=True):
            yield from _or_singly(single, own, workers, work)
    else:
        yield lines, rows


def _embed(prompt: str | None, program: Program, lines: _Lines) -> Iterator[_Rows]:
    vectors, cut = embedder_of(program).vectors(program, [text for _, text in lines], prompt)
    yield _Rows(vectors.tobytes(), cut)


def _append(file: BinaryIO, count: int, vectors: bytes, width: int) -> int:
    """Adds rows to so many, and returns their new number. The file is then a whole array again.

    numpy leaves room in the header for the number of rows to grow.
    """
    file.write(vectors)
    file.seek(0)
    count += len(vectors) // (width * np.dtype("<f4").itemsize)
    header: dict[str, Any] = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, 2)
    file.flush()
    return count
