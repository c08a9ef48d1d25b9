"""The line that a terminal shows during a compilation."""

import contextlib
import os
import pty
import re
import termios
import threading

import pytest
import torch

import tilewright as tw
from tilewright import pipeline, progress
from tilewright.core.options import Options


class Terminal:
    def __init__(self):
        self.text, self._changed = "", threading.Condition()

    @contextlib.contextmanager
    def as_stderr(self, columns=80):
        screen, device = pty.openpty()
        termios.tcsetwinsize(device, (24, columns))
        reader = threading.Thread(target=self._read, args=(screen,))
        reader.start()
        try:
            with open(device, "w") as stream, contextlib.redirect_stderr(stream):
                yield
        finally:
            reader.join()
            os.close(screen)

    def wait_for(self, words):
        with self._changed:
            assert self._changed.wait_for(lambda: words in self.text, timeout=60)

    @property
    def visible(self):
        line = ""
        for part in self.text.split("\r"):
            line = part + line[len(part) :]
        return line.strip()

    def _read(self, screen):
        with contextlib.suppress(OSError):  # the other end is closed
            while data := os.read(screen, 4096):
                with self._changed:
                    self.text += data.decode()
                    self._changed.notify_all()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    return Terminal()


@pytest.mark.parametrize("caller", ["python", "command"])
def test_the_line_names_the_stage_and_is_cleared(terminal, tilewright, monkeypatch, caller):
    monkeypatch.setattr(pipeline, "link", lambda *_: (terminal.wait_for("link"), 1 / 0))
    with terminal.as_stderr():
        if caller == "python":
            with pytest.raises(ZeroDivisionError):
                tw.compile(torch.neg, (torch.ones(2),))
        else:
            with pytest.raises(ZeroDivisionError):
                tilewright("compile models.py:net --input 2x8xf32 -o net.vmfb --traceback")
    last = len(pipeline.STAGE_NAMES)
    assert re.search(rf"\rtilewright: link \({last} of {last}\), \d+ s", terminal.text)
    assert "\n" not in terminal.text
    assert not terminal.visible


def test_the_line_fits_a_narrow_terminal(terminal):
    with terminal.as_stderr(columns=16), progress.shown(["import"], Options()):
        terminal.wait_for("imp")
    assert max(map(len, terminal.text.split("\r"))) == 15
    assert not terminal.visible


def test_a_short_compilation_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 3600)
    with terminal.as_stderr(), progress.shown(["import"], Options()):
        progress.enter("import")
    assert not terminal.text


def is_drawn(options):
    with progress.shown(["import"], options):
        return any(each.name == "tilewright-progress" for each in threading.enumerate())


def test_it_stays_out_of_printed_ir_and_of_files(terminal, tmp_path):
    with terminal.as_stderr():
        assert is_drawn(Options())
        assert not is_drawn(Options(print_after_all=True))
        assert not is_drawn(Options(print_after=("cse",)))
    with (tmp_path / "log").open("w") as log, contextlib.redirect_stderr(log):
        assert not is_drawn(Options())
