import pytest
import torch

from tilewright import api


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
