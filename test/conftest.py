"""Options, selection and fixtures for all the tests.

This file imports PyTorch only inside fixtures. Under xdist the controlling process reads it too,
before it starts the workers, and runs no test.
"""

import fcntl
import gc
import math
import os
import uuid

import pytest

import run_lines
from tilewright_runtime import LoadError
from tilewright_runtime.gpus.finding import present

# For what runs outside a test. A test has a cache of its own.
os.environ["TILEWRIGHT_CACHE_DIR"] = "off"


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        default="0:6",
        metavar="FIRST:END",
        help="the seeds of the property tests",
    )
    parser.addoption("--quick", action="store_true", help="one case of each test that is not slow")
    parser.addoption("--exhaustive", action="store_true", help="also the cases that are marked so")
    parser.addoption(
        "--gpu",
        default="vulkan",
        choices=["vulkan", "cuda", "hip"],
        help="the driver on which the tests of GPU kernels run",
    )


def pytest_configure():
    """Collects garbage less often, since the imports make millions of objects that never die."""
    gc.set_threshold(50_000)


def pytest_collect_file(file_path, parent):
    if run_lines.is_test(file_path):
        return run_lines.File.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """Refuses a test function of which CI would run no case."""
    made = yield
    is_test = isinstance(made, list) and made  # a function's cases, where a class is one collector
    if is_test and all(each.get_closest_marker("exhaustive") for each in made):
        raise pytest.Collector.CollectError(
            f"every case of {name} is marked exhaustive, so CI would never run it; "
            "mark only its further cases, with support.exhaustive"
        )
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    quick, kept = set(), []
    for item in items:
        test = item.nodeid.partition("[")[0]
        if any(name.endswith("seed") for name in item.fixturenames):
            item.add_marker("seeded")
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            continue
        if config.getoption("quick") and (item.get_closest_marker("slow") or test in quick):
            continue
        quick.add(test)
        kept.append(item)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = sorted(kept, key=_may_open_a_gpu)


def _may_open_a_gpu(item):
    """Sorts such tests last. Once lavapipe is open, threads spin until the worker ends."""
    names = item.name, *item.fixturenames
    return any(word in name for name in names for word in ("gpu", "vulkan"))


def pytest_collection_finish():
    """Freezes the imported objects, so that no collection walks PyTorch and transformers again."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """Runs a test that takes `seed` once for each seed that `--seeds` names.

    `gpu_seed` has half as many, since lavapipe is slow. `sparse_seed` has a sixth, for a test that
    has many other parameters.
    """
    first, end = map(int, metafunc.config.getoption("seeds").split(":"))
    for name, share in (("seed", 1), ("gpu_seed", 2), ("sparse_seed", 6)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(first, first + math.ceil((end - first) / share)))


def _if_present(api):
    """Returns the API's target if this machine has a device for it. Else skips, or fails in CI."""
    try:
        present(api)
    except LoadError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return api


@pytest.fixture(scope="session")
def vulkan():
    return _if_present("vulkan")


@pytest.fixture(scope="session")
def gpu(request):
    return _if_present(request.config.getoption("gpu"))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """A function `(name, fill)` that returns a folder, which one worker fills for all."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def made(name, fill):
        (folder := root / name).mkdir(exist_ok=True)
        with (root / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (mark := root / f"{name}.done").exists():
                fill(folder)
                mark.touch()
        return folder

    return made


@pytest.fixture(scope="module")
def loaded_programs():
    """The programs of `together` by path. A GPU's driver compiles their kernels at each load."""
    return {}


@pytest.fixture
def together(request, made_once, loaded_programs):
    """Compiles the cases of a parametrized test as one program. See together.py."""

    from together import Together

    return Together(request.node, made_once, loaded_programs)


@pytest.fixture
def case(together):
    """The entry point of a test that is marked `compiled`. See together.py."""
    return together.marked()


@pytest.fixture(autouse=True)
def seeded_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return folder
