"""Reading and writing a tuning log, and what it recommends."""

import json
from dataclasses import replace

import pytest
import torch

from support import ROOT
from tilewright import TuningWarning, UsageError, pipeline
from tilewright.core.options import Options
from tilewright.frontend.sources import import_model
from tilewright.schedule.tuning_choices import Choices, read_choices
from tilewright.schedule.tuning_log import Outcome, TuningLog, TuningRecord
from tilewright.tuning.pairs import Pairs
from tilewright.tuning.tuner import parse_budget

A, B, C = (
    TuningRecord("znver4", name, {"mr": 4}, Outcome.OK, 1.5, [0.25], [0.375]) for name in "abc"
)


def text(*records):
    return "".join(f"{each.to_json()}\n" for each in records)


def read(tmp_path, contents):
    (path := tmp_path / "log").write_bytes(
        contents if type(contents) is bytes else contents.encode()
    )
    return TuningLog.read(path)


def test_a_log_that_is_torn_anywhere_loses_one_record_and_takes_more(tmp_path):
    whole = text(A, B)
    for end in range(len(whole)):
        (path := tmp_path / "log").write_text(whole[:end])
        TuningLog.for_appending(path).append(C)
        assert path.read_text().startswith(whole[:end])
        kept = [x for x in (A, B) if x.to_json() in whole[:end]]
        assert TuningLog.read(path).records == [*kept, C]


@pytest.mark.parametrize("cut", [0, 1, 30])
def test_logs_can_be_concatenated_even_after_a_torn_line(tmp_path, cut):
    log = read(tmp_path, text(A, B)[: len(text(A, B)) - cut] + text(C))
    assert log.records == ([A, B, C] if cut <= 1 else [A, C])
    assert log.notices == ([] if cut <= 1 else ["ignoring what is no whole record, in line 2"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_an_editor_or_a_shell_saved(tmp_path, encoding):
    edited = text(A, B).replace("\n", " \r\n\r\n") + json.dumps(
        json.loads(C.to_json()), sort_keys=True
    )
    log = read(tmp_path, edited.encode(encoding))
    assert (log.records, log.notices) == ([A, B, C], [])


def test_other_versions_are_ignored_with_a_notice(tmp_path):
    log = read(tmp_path, text(A, replace(B, generator=0)) + '{"version": 2, "other": []}\n')
    assert log.records == [A]
    assert "1 record in a newer format" in log.notices[0]
    assert "1 record for another version of the kernel generator" in log.notices[1]


@pytest.mark.parametrize(
    "change", [{"speedup": "high"}, {"schedule": 3}, {"outcome": "fine"}, {"time": None}]
)
def test_a_record_with_a_wrong_field_is_ignored(tmp_path, change):
    log = read(tmp_path, text(A) + json.dumps(json.loads(B.to_json()) | change))
    assert (log.records, len(log.notices)) == ([A], 1)


@pytest.mark.parametrize("contents", ["import torch\n", '{"name": 1}\n', b"PK\x03\x04\xff\x00"])
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, contents):
    with pytest.raises(UsageError, match="is not a tuning log"):
        read(tmp_path, contents)
    before = (tmp_path / "log").read_bytes()
    with pytest.raises(UsageError, match="is not a tuning log"):
        TuningLog.for_appending(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == before


def test_a_log_that_cannot_be_read_or_written(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read the tuning log .*absent: No such file"):
        read_choices(tmp_path / "absent")
    with pytest.raises(UsageError, match="cannot write the tuning log"):
        TuningLog.for_appending(tmp_path / "no folder" / "log")


def test_the_fastest_schedule_whose_last_verdict_accepts_it_is_chosen():
    def verdict(mr, speedup, time, outcome=Outcome.ACCEPTED):
        return replace(A, schedule={"mr": mr}, outcome=outcome, speedup=speedup, time=time)

    records = [
        verdict(1, 1.1, 5),
        verdict(2, 1.2, 1),
        verdict(3, 1.3, 2),
        verdict(3, 1.3, 3, Outcome.REJECTED),
        verdict(4, 1.4, 4, Outcome.OK),
    ]
    for order in (records, records[::-1]):
        assert Choices.of(order).schedule("znver4", "a") == {"mr": 2}
        assert Choices.of(order).schedule("znver3", "a") is None


def test_a_log_of_version_1_still_opens_whole():
    path = ROOT / "test/fixtures/tuning1.jsonl"
    log = TuningLog.read(path)
    assert (len(log.records), log.notices) == (len(path.read_text().splitlines()), [])


def test_a_win_must_be_steady():
    rival = [1.0] * 9
    assert Pairs([0.9] * 8 + [5], rival).wins_by(0.05)
    assert not Pairs([0.1] + [1.01] * 8, rival).wins_by(0)
    assert not Pairs([0.9] * 5 + [1.1] * 4, rival).wins_by(0.05)


def test_budgets():
    assert list(map(parse_budget, ["120s", "90", "5m", "1.5 min", "1H", 7])) == [
        120,
        90,
        300,
        90,
        3600,
        7,
    ]
    for wrong in ("0s", "soon", "5ms", -1, None):
        with pytest.raises(UsageError, match="expected a budget such as 120s"):
            parse_budget(wrong)


@pytest.mark.parametrize(
    ("tile", "stops_at", "options", "reason"),
    [
        (3, "import", {}, "no algorithm is so named"),
        (2, "import", {"weights": "int8"}, "every convolution is direct"),
        (2, "tiling", {}, "resume from before"),
    ],
)
def test_a_choice_of_winograds_form_that_cannot_apply_gets_a_notice(
    tile, stops_at, options, reason, tmp_path
):
    workload, schedule = "convolution3x3_1x8x8x32x32", {"winograd_tile": tile}
    (tmp_path / "log").write_text(
        text(TuningRecord("x86-64-v3", workload, schedule, Outcome.ACCEPTED))
    )
    plain = Options("x86-64-v3", **options)
    with pipeline.compilation(plain):
        unit = import_model(torch.nn.Conv2d(32, 32, 3), (torch.ones(1, 32, 10, 10),), {}, None)
        pipeline.run_stages(unit, plain, stops_at)
        with pytest.warns(TuningWarning, match=f"{workload}.*{reason}"):
            pipeline.run_stages(
                unit, replace(plain, tuning=read_choices(tmp_path / "log")), "tiling"
            )
