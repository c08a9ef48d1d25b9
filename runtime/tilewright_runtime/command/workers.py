"""Works through many inputs in their order: in this process, or on a Ray cluster."""

import argparse
import logging
import os
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, TypeVar

from tilewright_runtime import Error, Program, RunError
from tilewright_runtime.tasks.common import import_extra

LOCAL = "local"
# A worker may die by chance, but an input that has killed so many is the cause.
_ATTEMPTS = 3
# So many inputs are under way for each worker, so that a slow one does not leave the others idle.
_AHEAD = 8

_Item = TypeVar("_Item")
_Part = TypeVar("_Part")
Work = Callable[[Program, _Item], Iterable[_Part]]
"""A picklable function that yields an item's results in parts, which are written as they come."""


def add_ray(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help=f"run on this Ray cluster, with --threads in each worker; '{LOCAL}' starts one here",
    )


class Workers:
    """Runs work where `--ray` says. Ray is started for the first item, and stopped by `close`."""

    def __init__(self, program: Program, args: argparse.Namespace) -> None:
        self._program, self._address, self._threads = program, args.ray, args.threads or 1
        self._ray: Any = None

    def results(
        self, work: Work[_Item, _Part], items: Iterable[_Item]
    ) -> Iterator[Iterable[_Part]]:
        """Yields the parts of each item. Iterating over them raises what its work has raised."""
        if self._address is None:
            yield from (work(self._program, each) for each in items)
            return
        task, program, count = self._cluster
        pending, running = iter(items), deque[Any]()
        while True:
            more = islice(pending, _AHEAD * count - len(running))
            running.extend(task.remote([program], self._threads, work, each) for each in more)
            if not running:
                return
            yield self._replayed(running.popleft())

    def close(self) -> None:
        if self._ray is not None:
            self._ray.shutdown()

    @cached_property
    def _cluster(self) -> tuple[Any, Any, int]:
        """The remote function, a reference to the program, and the workers that the CPUs allow."""
        self._ray = ray = _connect(self._address)
        if (cpus := int(ray.cluster_resources().get("CPU", 0))) < self._threads:
            raise Error(f"a worker needs {self._threads} CPUs, and the cluster has {cpus}")
        task = ray.remote(num_cpus=self._threads, max_retries=_ATTEMPTS - 1)(_work_remotely)
        return task, ray.put(pickle.dumps(self._program)), cpus // self._threads

    def _replayed(self, result: Any) -> Iterator[Any]:
        errors = self._ray.exceptions
        try:
            parts, notices, failure = self._ray.get(result)
        except (errors.WorkerCrashedError, errors.OutOfMemoryError, errors.NodeDiedError) as error:
            cause = type(error).__name__
            raise WorkerDied(
                f"its Ray worker died in each of {_ATTEMPTS} tries ({cause})"
            ) from error
        for notice in notices:
            warnings.warn(notice, stacklevel=1)
        yield from parts
        if failure is not None:
            raise failure


class WorkerDied(RunError):
    """An item has killed every worker that took it. The message does not name the item."""


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        # Without clusters, Ray listens on loopback alone, and probes no route for its own address.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray = import_extra("ray", "ray")
    try:
        with _keeping_to_this_machine(ray):
            # On finding a TPU, Ray would ask Google's metadata address for its type.
            own = {"include_dashboard": False, "resources": {"TPU": 0}} if address == LOCAL else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, ValueError) as error:
        raise Error(f"cannot connect to Ray at {address}: {error}") from error
    return ray


@contextmanager
def _keeping_to_this_machine(ray: Any) -> Iterator[None]:
    """Keeps a new cluster from starting its API server, which no option turns off.

    Without the dashboard, that process only gathers usage statistics. It asks the metadata
    addresses of three clouds about its host before it looks whether the statistics are wanted.
    """
    node = ray._private.node.Node
    start, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = start


def _work_remotely(
    program: list[Any], threads: int, work: Work[_Item, _Part], item: _Item
) -> tuple[list[_Part], list[Any], Error | None]:
    """Returns the parts, the warnings and any error. In a list, Ray passes on a mere reference."""
    parts, failure, loaded = list[_Part](), None, _loaded(program[0], threads)
    with warnings.catch_warnings(record=True) as notices:
        try:
            for part in work(loaded, item):
                parts.append(part)
        except Error as error:
            failure = error
    return parts, [each.message for each in notices], failure


@lru_cache(maxsize=1)
def _loaded(reference: Any, threads: int) -> Program:
    program = pickle.loads(sys.modules["ray"].get(reference))
    program.threads = threads
    return program
