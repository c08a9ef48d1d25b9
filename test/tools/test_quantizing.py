"""`--precision int8`, `--calibration` and `--exclude` in each verb."""

import base64
import gzip
import re

import numpy as np
import pytest

SOURCE = "{root}/test/quantized_models.py:stock --input 8x32xf32 --precision int8"


@pytest.fixture
def examples(tmp_path):
    values = np.random.default_rng(0).standard_normal((6, 8, 32), np.float32)
    np.save(tmp_path / "examples.npy", values)
    return values


@pytest.mark.slow
def test_inspect_shows_each_layer(tilewright, examples):
    tilewright(f"compile {SOURCE} --calibration examples.npy --exclude 2 -o net.vmfb")
    listing = tilewright("inspect net.vmfb").out
    assert re.search(r"^ +0 .* int8, fixed scales +\d\.\d\d%$", listing, re.MULTILINE)
    assert re.search(r"^ +2 .* floats: excluded", listing, re.MULTILINE)


@pytest.mark.slow
def test_a_folder_gives_what_one_file_does(tilewright, examples, tmp_path):
    (tmp_path / "set").mkdir()
    for number, each in enumerate(examples):
        np.save(tmp_path / "set" / f"{number}.npy", each)
    results = []
    for name in ("examples.npy", "set"):
        tilewright(f"compile {SOURCE} --calibration {name} --compile-to quantize -o x.mlir")
        results.append([(tmp_path / each).read_bytes() for each in ("x.mlir", "x.irpa")])
    assert results[0] == results[1]


def test_a_bad_file_is_named(tilewright, examples, tmp_path):
    np.save(tmp_path / "narrow.npy", examples[..., :31])
    for name, message in [("narrow.npy", "example 0"), ("absent.npy", "absent.npy")]:
        assert message in tilewright(f"compile {SOURCE} --calibration {name} -o x.vmfb", 2).err


@pytest.mark.slow
def test_check_ranks_the_layers(tilewright, examples):
    ranking = tilewright(f"check {SOURCE} --calibration examples.npy").out
    assert sorted(re.findall(r"e-0\d +(\d) +aten.linear", ranking)) == ["0", "2"]


@pytest.mark.slow
def test_the_report_has_the_layers(tilewright, examples, tmp_path):
    tilewright(f"report {SOURCE} --calibration examples.npy -o report.html")
    data = re.search(r'id="data"[^>]*>([^<]*)', (tmp_path / "report.html").read_text())[1]
    assert b"int8, fixed scales" in gzip.decompress(base64.b64decode(data))
