import pytest

from tilewright_tools.main import main


@pytest.fixture
def tilewright(tmp_path, monkeypatch, capfd):
    """Runs a command in this process and in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned, printed = main(list(map(str, words))), capfd.readouterr()
        assert returned == status, printed.err
        return printed

    return run
