"""`generate --prompts`: files as tools save them, and results that survive a failed run."""

import json
from pathlib import Path

import pytest

from tilewright_runtime.command import prompts
from tilewright_tools.main import main

CLEAN = [
    {"id": 1, "prompt": "the sky", "max_tokens": 6},
    {"id": 2, "prompt": "the sun", "raw": True, "top_k": 3},
    {"id": 3, "messages": [{"role": "user", "content": "why"}]},
]
TABLE = [
    CLEAN[0] | {"max_tokens": 6.0, "raw": "false", "top_k": None, "messages": None},
    CLEAN[1] | {"max_tokens": None, "raw": "True", "top_k": 3.0, "messages": None},
    CLEAN[2] | {"max_tokens": float("nan"), "raw": 0.0, "top_k": None, "prompt": None},
]


def lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


@pytest.fixture
def answer(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, status=0, output="out.jsonl"):
        Path("in.jsonl").write_text(text)
        words = ["generate", str(llama.file), "--prompts", "in.jsonl", "-o", output]
        assert main([*words, "--seed=0", *(flags or ["--max-tokens=4"])]) == status
        return Path(output).read_text() if Path(output).is_file() else None

    return run


@pytest.mark.parametrize(
    "text",
    [json.dumps(CLEAN), json.dumps(CLEAN, indent=2), lines(TABLE), json.dumps(TABLE)],
    ids=["array", "indented", "table", "table as an array"],
)
def test_an_array_or_a_table_gives_the_clean_files_results(answer, text):
    assert answer(text) == answer(lines(CLEAN), output="clean.jsonl")


@pytest.mark.parametrize("prompt", [[5, 6, 7], CLEAN[2]["messages"] * 2])
def test_one_list_of_tokens_or_of_messages_is_one_prompt(answer, prompt):
    assert answer(json.dumps(prompt, indent=1)) == answer(lines([{"prompt": prompt}]))


def test_a_fault_in_an_indented_array_is_named_by_its_line(answer, capsys):
    assert answer('[\n\n "a"\n "b"\n]', status=2) is None
    assert "in.jsonl:4: the array is not valid JSON" in capsys.readouterr().err


def test_a_value_that_is_no_number_or_no_truth_value_is_named(answer):
    text = lines([{"prompt": "a", "raw": "maybe"}, {"prompt": "a", "max_tokens": 6.5}])
    first, second = answer(text, status=1).splitlines()
    assert "raw must be true or false, got 'maybe'" in first and "got 6.5" in second


def test_answers_that_the_default_limit_cuts_are_counted(answer, capsys):
    answer(lines(["a", {"prompt": "a", "max_tokens": 2}]), "--min-tokens=300")
    assert capsys.readouterr().err.count("notice: 1 of 2 answers were cut at the default") == 1


def test_another_kind_of_file_is_not_overwritten(answer, capsys):
    Path("more.jsonl").write_text(lines(CLEAN))
    assert answer('"a"', output="more.jsonl", status=2) == lines(CLEAN)
    assert answer('"a"', output="out.csv", status=2) is None
    errors = capsys.readouterr().err
    assert "which is not a file of answers" in errors and "has the suffix .jsonl" in errors


def test_an_interrupted_batch_keeps_the_old_results_and_goes_on(answer, monkeypatch):
    expected, earlier = answer(lines(CLEAN), output="whole.jsonl"), answer('"b"')
    own, answered = prompts._answer, []

    def counted(generation):
        answered.append(generation)
        if len(answered) == 3:
            raise KeyboardInterrupt
        return own(generation)

    monkeypatch.setattr(prompts, "_answer", counted)
    assert answer(lines(CLEAN), status=130) == earlier
    assert (answer(lines(CLEAN)), len(answered)) == (expected, 4)
    assert sorted(x.name for x in Path().iterdir()) == ["in.jsonl", "out.jsonl", "whole.jsonl"]
