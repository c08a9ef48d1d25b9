import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--seeds",
        default="0:24",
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
