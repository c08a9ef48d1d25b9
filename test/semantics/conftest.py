import pytest


@pytest.fixture
def program(case):
    """The compiled entry point of a test that is marked `compiled`. See together.py."""
    return case.program
