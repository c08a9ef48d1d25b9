"""The verbs, on a program with several entry points."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import retriever

import tilewright as tw

pytestmark = pytest.mark.slow

SOURCE = "{root}/samples/retriever.py:entries"


@pytest.fixture(scope="module")
def compiled():
    return tw.compile(retriever.entries)


@pytest.fixture(autouse=True)
def program_file(compiled, tmp_path):
    compiled.save(tmp_path / "both.vmfb")


def test_the_sample_finds_what_it_stored(compiled):
    features = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    assert compiled["store"](np.array([9, 3, 700, 1, 2]), features) is None
    assert compiled["search"](features[1:3]).tolist() == [3, 700]


def test_a_verb_that_calls_needs_the_entry(tilewright):
    for verb in ("run", "bench --seconds 0.01"):
        line = f"{verb} both.vmfb --input 2x64xf32"
        assert "entry points store, search with --entry" in tilewright(line, 2).err
        assert "no entry point 'find'" in tilewright(f"{line} --entry find", 2).err
        assert tilewright(f"{line} --entry search").out


def test_inspect_and_objdump_show_all_entries_or_one(tilewright):
    listed = tilewright("inspect both.vmfb").out
    assert "signature: Retriever.store(" in listed and "dispatches of search: " in listed
    assert listed.count("shares its state index") == 2 and listed.count("\nweights: ") == 1
    one = json.loads(tilewright("inspect both.vmfb --entry search --input 2x64xf32 --json").out)
    assert (one["entry"], one["other_entries"]) == ("search", [])
    assert "Dx1000x32" in tilewright("objdump both.vmfb").out
    assert "Dx1000x32" not in tilewright("objdump both.vmfb --entry store").out


def test_profile_and_report_read_a_compiled_file(tilewright, tmp_path):
    flags = "both.vmfb --entry search --input 2x64xf32 --seconds 0.01"
    assert "Dx1000x32" in tilewright(f"profile {flags}").out
    tilewright(f"report {flags} -o page.html")
    assert "Retriever.search" in (tmp_path / "page.html").read_text()
    assert "compiled already" in tilewright(f"report {flags} -o page.html --weights int8", 2).err


def test_compile_and_check_take_entries_from_a_python_file(tilewright):
    tilewright(f"compile {SOURCE} --compile-to tiling -o both.mlir")
    tilewright("compile both.mlir --entry search -o search.vmfb")
    assert "i64[2]" in tilewright("run search.vmfb --input 2x64xf32").out
    assert "matches" in tilewright(f"check {SOURCE} --entry search --input 2x64xf32").out


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_c_library_has_a_function_for_each_entry(tilewright, tmp_path):
    tilewright("export both.vmfb --name net -o .")
    flags = ["-Wall", "-Wextra", "-Werror", "-L.", "-lnet", "-Wl,-rpath,$ORIGIN", "-o", "example"]
    subprocess.run(["cc", "net_example.c", *flags], check=True)
    assert subprocess.check_output(["./example"], text=True).startswith("search, output 0: [")
    tilewright("export both.vmfb --name one --entry search -o .")
    header = (tmp_path / "one.h").read_text()
    assert "int one_search(" in header and "one_store" not in header
