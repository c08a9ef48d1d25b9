"""What the docs quote from the code is there."""

import pkgutil
import re

import pytest

from support import ROOT
from tilewright import pipeline
from tilewright_tools.main import VERBS, main

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The changelog also names what is gone.
CURRENT = "\n".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_files_that_they_name_exist():
    folders = ("compiler", "runtime", "tools", "test", "samples", "lessons", "benchmarks")
    files = [str(each) for folder in folders for each in (ROOT / folder).rglob("*.py")]
    named = {x for page in PAGES for x in re.findall(r"`([a-z_/]+\.py)`", page.read_text())}
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in files)] == []


def test_their_links_lead_to_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*\.md|)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / name if name else page).read_text().lower()
            headings = [re.sub(r"[^\w -]", "", x) for x in re.findall("^#+ (.*)", text, re.M)]
            assert anchor in ["", *(each.replace(" ", "-") for each in headings)], page.name


def test_the_python_names_that_they_show_exist():
    def exists(name):
        try:
            pkgutil.resolve_name(re.sub(r"^tw\b", "tilewright", name))
        except (AttributeError, ImportError):
            return False
        return True

    names = set(re.findall(r"(?<![\w/])(?:tw|tilewright_runtime)(?:\.\w+)+", CURRENT))
    for package, imported in re.findall(r"^from (tilewright\S*) import (.*)", CURRENT, re.M):
        names |= {f"{package}.{each}" for each in imported.split(", ")}
    assert "tw.compile" in names
    assert sorted(name for name in names if not exists(name)) == []


def test_the_flags_that_they_show_exist(capsys):
    def flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))

    of_verb = {}
    for verb in VERBS:
        with pytest.raises(SystemExit):
            main([verb, "--help"])
        of_verb[verb] = set(re.findall(r"(?:^  |, )(--[a-z0-9-]+)", capsys.readouterr().out, re.M))
    for verb, words in re.findall(rf"\btilewright ({'|'.join(VERBS)}) ([^`|#\n]*)", CURRENT):
        assert flags(words) <= of_verb[verb], f"tilewright {verb} {words}"

    patterns = ["benchmarks/*.py", "samples/*.py", "test/conftest.py", "test/operators/*.py"]
    scripts = [path for each in [*patterns, "tools/[a-z]*-*"] for path in ROOT.glob(each)]
    of_scripts = flags("\n".join(path.read_text() for path in scripts))
    of_other_programs = {"--build", "--device", "--function", "--local-dir", "--module"}
    assert flags(CURRENT).difference(of_scripts, of_other_programs, *of_verb.values()) == set()


def test_the_table_of_stages_has_every_pass():
    assert [name for name in pipeline.OWN_PASSES if f"`{name}`" not in ARCHITECTURE] == []


@pytest.mark.slow
def test_the_walk_through_the_stages_quotes_real_ir(tmp_path):
    inputs = ["--input", "?x?x3200xf32", "--input", "8640x3200xf16", "--target", "x86-64-v4"]
    outputs = ["--dump-dir", str(tmp_path), "-o", str(tmp_path / "mmt.vmfb")]
    assert main(["compile", f"{ROOT}/samples/mmt.py:mmt", *inputs, *outputs]) == 0
    excerpts = re.findall("```mlir\n(.*?)```", ARCHITECTURE, re.DOTALL)
    for excerpt, dump in zip(excerpts, sorted(tmp_path.glob("[0-9]*-*.mlir")), strict=True):
        for line in excerpt.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("...") if part)
            assert re.search(pattern, dump.read_text()), (dump.name, line)
