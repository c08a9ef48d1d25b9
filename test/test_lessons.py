"""Each lesson is a program that asserts what it claims."""

import runpy

import pytest

from support import ROOT, require_target

LESSONS = sorted((ROOT / "lessons").glob("*.py"))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda each: each.stem)
def test_a_lesson_runs(lesson):
    if "x86-64-v3" in lesson.read_text():
        require_target("x86-64-v3")
    runpy.run_path(str(lesson), run_name="__main__")


def test_the_readme_links_all_five():
    readme = (ROOT / "README.md").read_text()
    assert [each.name[0] for each in LESSONS if f"(lessons/{each.name})" in readme] == [*"12345"]
