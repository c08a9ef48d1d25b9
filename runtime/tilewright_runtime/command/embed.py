import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilewright_runtime import Error, Program, UsageError, load
from tilewright_runtime.artifact import EMBEDDING
from tilewright_runtime.command import batches
from tilewright_runtime.command.flags import (
    add_program,
    add_threads,
    check_output,
    existing_program,
)
from tilewright_runtime.embedding import embedder_of
from tilewright_runtime.tasks import require_task

# Their vectors are written together, and are what a Ray actor takes at a time.
_LINES_AT_ONCE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add = parser.add_argument
    add("texts", nargs="+", type=Path, help="UTF-8 files with a text on each line; - is the input")
    add("-o", "--output", type=Path, required=True, help="the .npy file, with a row for each text")
    add("--prompt", metavar="TEXT", help="goes before each text; default: the checkpoint's")
    add_threads(parser)
    batches.add_ray(parser)


def run(args: argparse.Namespace) -> None:
    for source in (args.program, *args.texts):
        check_output(args.output, source)
    program = load(existing_program(args), args.threads, target=args.target)
    require_task(program, EMBEDDING)
    embedder, places, texts, unread = embedder_of(program), list[str](), list[str](), 0
    nothing, _ = embedder.vectors(program, [], args.prompt)
    for path in args.texts:
        try:
            lines = batches.read_lines(path)
        except UsageError as error:
            batches.report("embed", "error", error)
            unread += 1
            continue
        places += [f"{path}:{number}" for number in lines]
        texts += lines.values()
    if unread == len(args.texts):
        raise Error("no file could be read")
    starts = range(0, len(texts), _LINES_AT_ONCE)
    items, work = [texts[at : at + _LINES_AT_ONCE] for at in starts], partial(_embed, args.prompt)
    with args.output.open("wb") as file, batches.progress(len(texts), "text", "embed") as bar:
        _append(file, 0, nothing)
        for start, ((vectors, cut),) in zip(
            starts, batches.results(program, work, items, args), strict=True
        ):
            _append(file, start, vectors)
            for at in cut:
                notice = f"{places[start + at]} is cut at the limit of {embedder.limit} tokens"
                batches.report("embed", "notice", notice, bar)
            bar.update(len(vectors))
    print(f"{len(texts)} vectors of {nothing.shape[1]} -> {args.output}")
    if unread:
        raise Error(f"{unread} of {len(args.texts)} files could not be read, and have no rows")


def _embed(
    prompt: str | None, program: Program, texts: Sequence[str]
) -> Iterator[tuple[np.ndarray, list[int]]]:
    yield embedder_of(program).vectors(program, texts, prompt)


def _append(file: BinaryIO, rows: int, vectors: np.ndarray) -> None:
    """The file is a whole array after each batch. numpy leaves its header room to grow."""
    file.write(vectors.data if len(vectors) else b"")
    header = np.lib.format.header_data_from_array_1_0(vectors)
    file.seek(0)
    shape = rows + len(vectors), vectors.shape[1]
    np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
    file.seek(0, 2)
    file.flush()
