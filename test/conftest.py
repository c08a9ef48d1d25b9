import os
import uuid

import pytest
import torch

# For what runs outside a test. A test has a cache of its own.
os.environ["TILEWRIGHT_CACHE_DIR"] = "off"


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        default="0:16",
        metavar="FIRST:END",
        help="the seeds of the property tests",
    )


def pytest_generate_tests(metafunc):
    """A test that takes `seed` runs for each; the quick subset keeps the first three."""
    if "seed" in metafunc.fixturenames:
        first, end = map(int, metafunc.config.getoption("seeds").split(":"))
        seeds = [
            pytest.param(seed, marks=[pytest.mark.slow] if seed >= first + 3 else [])
            for seed in range(first, end)
        ]
        metafunc.parametrize("seed", seeds)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return folder
