import gc
import math
import os
import uuid

import pytest
import torch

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
    parser.addoption(
        "--gpu",
        default="vulkan",
        choices=["vulkan", "cuda", "hip"],
        help="the driver on which the tests of GPU kernels run",
    )


def pytest_collection_finish():
    """Or each full collection would walk all of PyTorch and transformers again."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """A test that takes `seed` runs for each; the quick subset keeps the first three.

    `gpu_seed` has half as many, since lavapipe is slow. `sparse_seed` has a sixth, for a test that
    has many other parameters.
    """
    first, end = map(int, metafunc.config.getoption("seeds").split(":"))
    for name, share in (("seed", 1), ("gpu_seed", 2), ("sparse_seed", 6)):
        if name in metafunc.fixturenames:
            seeds = [
                pytest.param(seed, marks=[pytest.mark.slow] if seed >= first + 3 else [])
                for seed in range(first, first + math.ceil((end - first) / share))
            ]
            metafunc.parametrize(name, seeds)


def _if_present(api):
    """The target of this machine's device. In CI, there must be one."""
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


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return folder
