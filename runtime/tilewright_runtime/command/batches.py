"""Works through many inputs in their order: in this process, or on a Ray cluster."""

import argparse
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tilewright_runtime import Error, Program, UsageError
from tilewright_runtime.tasks import import_extra

LOCAL = "local"
_Item = TypeVar("_Item")
_Piece = TypeVar("_Piece")
Work = Callable[[Program, _Item], Iterable[_Piece]]
"""It must pickle. Its results come in pieces, which this process can write as they are made."""


def add_ray(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help=f"run on this Ray cluster, with --threads in each actor; '{LOCAL}' starts one here",
    )


def read_lines(path: Path) -> dict[int, str]:
    """By their numbers, without those that are blank."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, encoding="utf-8-sig") as file:
            return {number: text for number, x in enumerate(file, 1) if (text := x.strip())}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {path}: it is not UTF-8 ({error.reason})") from error


def results(
    program: Program, work: Work[_Item, _Piece], items: Sequence[_Item], args: argparse.Namespace
) -> Iterator[Iterable[_Piece]]:
    """For each item. Iterating over one's pieces raises what its work has raised."""
    if args.ray is None or not items:
        return (work(program, each) for each in items)
    return _on_ray(program, work, items, args.ray, args.threads or 1)


@contextmanager
def progress(total: int, unit: str, extra: str) -> Iterator[Any]:
    """A bar that only a terminal gets."""
    tqdm = import_extra("tqdm", extra).tqdm
    with tqdm(total=total, unit=unit, disable=None, leave=False, dynamic_ncols=True) as bar:
        yield bar


def report(verb: str, kind: str, message: object, bar: Any = None) -> None:
    (bar.write if bar else print)(f"tilewright {verb}: {kind}: {message}", file=sys.stderr)


def _on_ray(
    program: Program, work: Work[_Item, _Piece], items: Sequence[_Item], address: str, threads: int
) -> Iterator[Iterable[_Piece]]:
    """Ray gives a dead actor's item to another, and passes on each item's result only once."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray, data = (import_extra(each, "ray") for each in ("ray", "ray.data"))
    try:
        own = {"include_dashboard": False} if address == LOCAL else {}
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, ValueError) as error:
        raise Error(f"cannot connect to Ray at {address}: {error}") from error
    try:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context, cpus = data.DataContext.get_current(), int(ray.cluster_resources().get("CPU", 0))
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        if cpus < threads:
            raise Error(f"an actor needs {threads} CPUs, and the cluster has {cpus}")
        rows = [{"item": pickle.dumps(each)} for each in items]
        dataset = data.from_items(rows, override_num_blocks=len(rows)).map(
            _Actor,
            fn_constructor_args=(ray.put(pickle.dumps(program)), work, threads),
            compute=data.ActorPoolStrategy(min_size=1, max_size=min(len(rows), cpus // threads)),
            num_cpus=threads,
        )
        for row in dataset.iter_rows():
            yield _replayed(*pickle.loads(row["result"]))
    finally:
        ray.shutdown()


class _Actor:
    def __init__(self, pickled: Any, work: Work[Any, Any], threads: int) -> None:
        self._program, self._work = pickle.loads(sys.modules["ray"].get(pickled)), work
        self._program.threads = threads

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        pieces, failure = [], None
        try:
            for piece in self._work(self._program, pickle.loads(row["item"])):
                pieces.append(piece)
        except Error as error:
            failure = error
        return {"result": pickle.dumps((pieces, failure))}


def _replayed(pieces: list[_Piece], failure: Error | None) -> Iterator[_Piece]:
    yield from pieces
    if failure is not None:
        raise failure
