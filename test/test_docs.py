"""What the docs quote from the code is there."""

import re

import pytest

from support import ROOT
from tilewright import pipeline
from tilewright_tools.main import main

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_files_that_they_name_exist():
    folders = ("compiler", "runtime", "tools", "test", "samples", "benchmarks")
    files = [str(each) for folder in folders for each in (ROOT / folder).rglob("*.py")]
    named = {x for page in PAGES for x in re.findall(r"`([a-z_/]+\.py)`", page.read_text())}
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in files)] == []


def test_their_links_lead_to_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*\.md|)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / name if name else page).read_text().lower()
            headings = [re.sub(r"[^\w -]", "", x) for x in re.findall("^#+ (.*)", text, re.M)]
            assert anchor in ["", *(each.replace(" ", "-") for each in headings)], page.name


def test_the_table_of_stages_has_every_pass():
    assert [name for name in pipeline.OWN_PASSES if f"`{name}`" not in ARCHITECTURE] == []


@pytest.mark.slow
def test_the_walk_through_the_stages_quotes_real_ir(tmp_path):
    inputs = ["--input", "?x?x3200xf32", "--input", "8640x3200xf16", "--target", "x86-64-v4"]
    outputs = ["--dump-dir", str(tmp_path), "-o", str(tmp_path / "mmt.vmfb")]
    assert main(["compile", f"{ROOT}/samples/mmt.py:mmt", *inputs, *outputs]) == 0
    excerpts = re.findall("```mlir\n(.*?)```", ARCHITECTURE, re.DOTALL)
    for excerpt, dump in zip(excerpts, sorted(tmp_path.glob("?-*.mlir")), strict=True):
        for line in excerpt.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("...") if part)
            assert re.search(pattern, dump.read_text()), (dump.name, line)
