import pytest
from sharing import WholeFile


@pytest.fixture
def program(request, made_once, entry):
    """The compiled form of what the test's decorator `compiles` names."""
    return WholeFile(request.node, made_once)(lambda entry: entry).program
