import platform
import re
from pathlib import Path
from unittest import mock

import pytest

import tilewright as tw
import tiny
from support import ROOT, run_without_torch
from tilewright_runtime.tasks.text.description import Description
from tilewright_tools.main import main

SPEEDS = r"prompt: \d+ tokens, [\d.]+ tokens/s; decoding: \d+ tokens(, [\d.]+ tokens/s)?\n"


def run(*words):
    return main(list(map(str, words)))


def test_generate_streams_text_without_torch_or_the_compiler(llama):
    flags = "--system brief --max-tokens 9 --temperature 0.9 --top-p 0.8 --seed 3 --threads 1"
    flags += " --top-k 9 --min-p 0.1 --repetition-penalty 1.2 --min-tokens 2 --stop zz"
    done = run_without_torch("generate", llama.file, *flags.split(), "--prompt", "the sky")
    options = {"system": "brief", "max_tokens": 9, "temperature": 0.9, "top_p": 0.8, "seed": 3}
    options |= {"top_k": 9, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2, "stop": "zz"}
    assert done.stdout.decode() == "".join(tw.generate(llama.program, "the sky", **options)) + "\n"
    assert re.fullmatch(SPEEDS, done.stderr.decode())


def test_a_full_context_is_a_notice(llama, capfd):
    prompt = "#" * (llama.context - 1)
    assert run("generate", llama.file, "--raw", "--temperature", 0, "--prompt", prompt) == 0
    assert re.fullmatch(f"stopped: the context is full.*\n{SPEEDS}", capfd.readouterr().err)


def test_the_default_limit_of_tokens_is_a_notice(llama, capfd):
    assert run("generate", llama.file, "--min-tokens", 300, "--prompt", "a") == 0
    notice = "stopped: the answer was cut at the default limit of 256 tokens.*\n"
    assert re.fullmatch(notice + SPEEDS, capfd.readouterr().err)


def test_a_template_variable_is_json_a_file_or_a_text(llama, tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "é"}]\r\n', "utf-8-sig")
    values = ["a=False", "b = 2", "c=high", f"tools=@{tmp_path}/tools.json"]
    flags = [f"--template-variable={each}" for each in values]
    with mock.patch("tilewright_runtime.generate", wraps=tw.generate) as generate:
        assert run("generate", llama.file, "--prompt", "a", "--max-tokens", 1, *flags) == 0
    expected = {"a": False, "b": 2, "c": "high", "tools": [{"name": "é"}]}
    assert generate.call_args.kwargs["template_variables"] == expected


def test_wrong_calls(llama, tmp_path, capfd):
    other = ROOT / f"test/fixtures/format1-{platform.machine()}.vmfb"
    output = ["-o", tmp_path / "x.vmfb"]
    for words, reason in [
        (["generate", other, "--prompt", "a"], "not a language model"),
        (["generate", llama.file, "--prompt", "#" * 700], "context holds 600"),
        (["generate", llama.file, "--prompt", "a", "--top-p", 2], "top-p must be"),
        (["compile", f"hf:{llama.folder}", "--input", "1x8xi64", *output], "leave out --input"),
        (["compile", "model.pt2", "--context", 8, *output], "--context sizes the cache"),
    ]:
        assert run(*words) == 2
        assert reason in capfd.readouterr().err


@pytest.mark.slow
def test_the_task_and_a_narrow_cache_survive_stopping_and_resuming(
    llama, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    stop = ["--context", 304, "--cache", "f16", "--dump-dir", "dump", "--compile-to", "tiling"]
    assert run("compile", f"hf:{llama.folder}", *stop, "-o", "x.mlir") == 0
    assert run("compile", "x.mlir", "--compile-from", "tiling", "-o", "x.vmfb") == 0
    assert capfd.readouterr() == ("", "")
    assert Path("dump/1-import.mlir").is_file()
    program = tw.load("x.vmfb")
    assert program.manifest.task == "causal"
    assert Description.from_attachments(program.attachments).context == 304
    generation = tw.generate(program, "a", raw=True, temperature=0, max_tokens=2)
    assert "".join(generation)
    assert generation.tokens == llama.greedy(generation.prompt_tokens, 2)
    tiny.assert_cache_stays_narrow(program, llama.eager, "f16", 0.002)
