"""Runs the RUN lines of .mlir and .test files as LLVM's lit would, but inside pytest's process.

`tilewright` and `FileCheck` are called as functions, which spares each line the start of Python and
the import of the compiler. Any other command is a child process. The syntax is a part of lit's:
`DEFINE:`, `%s`, `%S`, `%t`, a trailing backslash, `not`, and the words `|`, `&&`, `<` and `2>&1`.
"""

import glob
import io
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import filecheck.main
import pytest

from tilewright_tools.main import main as tilewright

SUFFIXES = (".mlir", ".test")
_FUNCTIONS = {
    "tilewright": lambda words: tilewright(words[1:]),
    "FileCheck": filecheck.main.main,
}


def is_test(path):
    """Tells a test from a file of IR that is only another test's input."""
    return path.suffix in SUFFIXES and bool(re.search("RUN:|CHECK", path.read_text()))


def run_lines(path):
    """Returns the file's RUN lines, with continuations joined and definitions expanded."""
    text = re.sub(r"\\\n// (RUN|DEFINE):", "", path.read_text())
    definitions, lines = {}, []
    for directive, line in re.findall(r"^\s*// (RUN|DEFINE):(.*)", text, re.MULTILINE):
        if directive == "DEFINE":
            name, line = line.split("=", 1)
        line = re.sub(r"%\{[\w-]+\}", lambda found: definitions[found[0]], line.strip())
        if directive == "DEFINE":
            definitions[name.strip()] = line
        else:
            lines.append(line)
    return lines


class File(pytest.File):
    def collect(self):
        item = Item.from_parent(self, name="run")
        if any(".vmfb" in line for line in run_lines(self.path)):
            item.add_marker("slow")
        yield item


class Item(pytest.Item):
    fixturenames = ()

    def runtest(self):
        import torch  # not at the top, for the reason that conftest.py gives

        lines = run_lines(self.path)
        if not lines:
            pytest.fail("the file has checks, but no RUN line", pytrace=False)
        torch.manual_seed(0)
        # A source of the form file.py:name puts its folder on the path.
        with TemporaryDirectory() as folder, mock.patch.object(sys, "path", sys.path.copy()):
            paths = {"%s": self.path, "%S": self.path.parent, "%t": Path(folder, "t")}
            for line in lines:
                words = [each for word in shlex.split(line) for each in _expand(word, paths)]
                for pipeline in _split(words, "&&"):
                    text = ""
                    for command in _split(pipeline, "|"):
                        text = _run(command, text)

    def reportinfo(self):
        return self.path, 0, self.path.name


def _expand(word, paths):
    """Substitutes paths. A star in a path is a wildcard, as for a shell."""
    if "*" in word and word.startswith("%"):
        pattern = re.sub("%[sSt]", lambda found: glob.escape(str(paths[found[0]])), word)
        return sorted(glob.glob(pattern)) or [word]
    return [re.sub("%[sSt]", lambda found: str(paths[found[0]]), word)]


def _split(words, separator):
    return [list(run) for between, run in groupby(words, separator.__eq__) if not between]


def _run(command, text):
    """Runs one command with `text` as its standard input, and returns its standard output."""
    must_fail = command[0] == "not"
    words = [each for each in command[must_fail:] if each != "2>&1"]
    if words[-2:-1] == ["<"]:
        words, text = words[:-2], Path(words[-1]).read_text()
    out = io.StringIO()
    err = out if "2>&1" in command else io.StringIO()
    status = _call(words, text, out, err)
    if bool(status) != must_fail:
        if text:
            print(f"The command's input:\n{text}")
        pytest.fail(f"{' '.join(command)}\nended with {status}:\n{err.getvalue()}", pytrace=False)
    return out.getvalue()


def _call(words, text, out, err):
    """Returns the command's exit status."""
    if words[0] not in _FUNCTIONS:
        program = sys.executable if words[0] == "python" else words[0]
        done = subprocess.run([program, *words[1:]], input=text, capture_output=True, text=True)
        out.write(done.stdout)
        err.write(done.stderr)
        return done.returncode
    stdin = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")
    with mock.patch.object(sys, "stdin", stdin), redirect_stdout(out), redirect_stderr(err):
        try:
            return _FUNCTIONS[words[0]](words)
        except SystemExit as stop:
            return stop.code
