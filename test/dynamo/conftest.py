import warnings

import pytest
import torch

import tilewright as tw
from tilewright import api


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    """A graph that fails to compile runs eagerly, and would pass any comparison with eager."""
    with warnings.catch_warnings(action="error", category=tw.FallbackWarning):
        yield


@pytest.fixture
def shared_cache(cache_folder, made_once, monkeypatch):
    """Lets the tests that count no compilations load the programs that others have compiled."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(made_once("dynamo", lambda _: None) / "cache"))


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """The programs that were compiled, as against loaded."""
    torch.compiler.reset()
    made, original = [], api.compile

    def counted(*args, **kwargs):
        made.append(original(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(api, "compile", counted)
    with torch.no_grad():
        yield made
