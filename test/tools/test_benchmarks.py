"""The benchmarks' races, and the page that they write. No time is asserted."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import contests
import measure
import pages
from breadth_programs import PROGRAMS
from built_files import Files
from contests import Contest, Limit, Metric, WrongAnswer, exact_contest
from results import OURS, Result, Row
from sections import EXTRAS, SECTIONS, programs
from support import ROOT


def result(*rows, machine="2 cores of a CPU", **fields):
    measured = {row.title: [row] for row in rows}
    made = Result(machine, "2030-01-02", ["abc1234"], {"peer": "1.2"}, list(measured), measured)
    return replace(made, **fields)


def row(title, speed):
    return Row(title, {OURS: 1e-3, "near": speed * 1e-3, "far": 1.0})


def blocks(root, page):
    return pages.generated_blocks((root / page).read_text())


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in (pages.PAGE, pages.README):
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


@pytest.fixture
def timed_by_name(monkeypatch):
    """Replaces the clock. Returns the seconds of each engine by name, for a test to fill in."""
    seconds = {}
    monkeypatch.setattr(contests, "race", lambda engines, *_: {x: seconds[x] for x in engines})
    return seconds


def test_the_page_and_the_readme_are_written_from_results(root):
    given = {"programs": result(row("a", 8), row("b", 2)), "operators": result(row("sort", 0.5))}
    pages.write(root, given)
    page, readme = blocks(root, pages.PAGE), blocks(root, pages.README)
    assert page["programs"].splitlines() == [
        "| µs | Tilewright | near | far | our speed |",
        "| --- | --- | --- | --- | --- |",
        "| b | 1,000 | 2,000 | 1,000,000 | 2.00 |",
        "| a | 1,000 | 8,000 | 1,000,000 | 8.00 |",
    ]
    assert page["tasks"] == "Not measured."
    assert all(x in page["machine"] for x in ("2 cores of a CPU", "2030-01-02", "peer 1.2"))
    assert "| near, far | 4.00 | 2.00 | b |" in readme["summary"]
    # The README has no line for that section, and names its weakest row all the same.
    assert "1 of all 3 races. The weakest of all is 0.50, for sort" in readme["summary"]


def test_writing_keeps_the_prose_and_replaces_every_figure(root):
    pages.write(root, {})
    empty = (root / pages.PAGE).read_text()
    pages.write(root, {name: result(row("a", 2)) for name in ("programs", "models")})
    pages.write(root, {})
    assert (root / pages.PAGE).read_text() == empty and "## Method" in empty


def test_the_readmes_figures_are_those_of_the_page():
    page, readme = blocks(ROOT, pages.PAGE), blocks(ROOT, pages.README)
    assert set(page) == {"machine", "summary", *SECTIONS}
    assert set(readme) == {"machine", "summary"}
    for name, text in readme.items():
        assert set(text.replace(pages.PAGE, "").splitlines()) <= set(page[name].splitlines())
    prose = (ROOT / pages.PAGE).read_text()
    assert all(f"\n## {each.heading}\n" in prose for each in SECTIONS.values())


def test_results_of_two_machines_are_refused(root):
    before = (root / pages.PAGE).read_text()
    mixed = {"programs": result(row("a", 2)), "models": result(row("a", 2), machine="another")}
    with pytest.raises(pages.MixedResults, match="2 cores of a CPU; another"):
        pages.write(root, mixed)
    assert (root / pages.PAGE).read_text() == before


def test_a_table_folds_its_strongest_rows_and_names_what_it_lacks():
    found = result(*(row(f"case {x}", x) for x in range(12, 0, -1)), failures={"bad": "why"})
    found.cases += ["bad", "skipped"]
    shown, folded = pages.table(SECTIONS["programs"], found).split("<details>")
    assert shown.index("case 1 ") < shown.index("case 10 ") and "case 11" in folded
    assert "`bad` failed: why" in folded and "Not measured: 1 of the 14 cases" in folded


def test_a_peer_counts_at_its_fastest_setup_even_if_that_is_wrong(timed_by_name):
    timed_by_name.update({OURS: 1, "peer: slow": 9, "peer: fast": 2, "other": 3, "the peak": 0.25})
    errors = {OURS: 0.01, "peer: slow": 0, "peer: fast": 0.5, "other": 0}
    engines, limits = dict.fromkeys(errors, list), {"the peak": Limit(list, calls=2)}
    found = Contest("job", engines, errors.get, Metric(0.1, "error"), limits=limits).run(3, 0)
    assert (found.seconds, found.speed) == ({OURS: 1, "peer": 2, "other": 3}, 2)
    assert list(found.details.values()) == ["50%", "1.0%, 50.0%"]
    assert found.notes == ["job: the answer of peer has an error of 5.0e-01."]


@pytest.mark.parametrize("answer", [1.001, np.nan])
def test_a_wrong_answer_of_ours_is_not_timed(answer):
    with pytest.raises(WrongAnswer):
        exact_contest("job", {OURS: lambda: np.array([answer])}, lambda: np.ones(1)).run(1, 0)


def test_a_missing_peer_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(EXTRAS, "llama", ("no-such-peer",))
    with pytest.raises(SystemExit, match=r"needs no-such-peer: pip install '\.\[llama\]'"):
        measure.main(["streams", "--folder", str(tmp_path)])


def test_a_section_saves_each_case_and_resumes_those_that_failed(
    monkeypatch, tmp_path, timed_by_name
):
    run, section, tried = measure.Run(tmp_path), SECTIONS["programs"], []
    timed_by_name[OURS] = 1

    def fails_once(case, _):
        tried.append(case)
        if tried == ["first"]:
            raise RuntimeError("no luck")
        yield Contest(case, {OURS: list}, error=None)

    monkeypatch.setattr(programs, "CASES", ["first", "second"])
    monkeypatch.setattr(programs, "contests", fails_once)
    for is_resumed, failures in [(False, {"first": "RuntimeError: no luck"}), (True, {})]:
        measure.start_result(run, section, is_resumed)
        measure.measure(run, section)
        assert run.results()["programs"].failures == failures
    assert tried == ["first", "second", "first"]
    assert [each.title for each in run.results()["programs"].rows] == ["first", "second"]


def test_there_are_sixty_programs_at_two_sizes_and_some_are_dynamic():
    cases = PROGRAMS.values()
    assert len(cases) >= 60
    assert all(small < large for small, large in (each.sizes for each in cases))
    assert any(each.dynamic for each in cases)


@pytest.mark.slow
def test_one_dynamic_build_is_checked_and_raced_at_both_sizes(tmp_path):
    with torch.no_grad():
        found = PROGRAMS["box_overlaps"].contests(Files(tmp_path), peers=lambda *_: {})
        rows = [each.run(rounds=1, pause=0) for each in found]
    assert [each.title for each in rows] == [f"`box_overlaps`, {x:,}, dynamic" for x in (100, 1500)]
    assert all(each.peers == ["eager"] for each in rows)
    assert len(list(tmp_path.rglob("*.vmfb"))) == 1
