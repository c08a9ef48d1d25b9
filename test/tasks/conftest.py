from types import SimpleNamespace

import pytest
import transformers as hf

import checkpoints
import tilewright as tw
from tilewright_tools.main import main


@pytest.fixture
def tilewright(tmp_path, monkeypatch, capfd):
    """Runs a command in this process and in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned, printed = main(list(map(str, words))), capfd.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from sentence_transformers.sentence_transformer import modules

    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    layers = modules.Dense(32 * len(modes), 24), modules.Normalize()
    prompt = {"prompts": {"query": "the sun:"}, "default_prompt_name": "query"}
    folder = tmp_path_factory.mktemp("bert")
    reference = checkpoints.saved(folder, "bert", modes, *layers, **prompt)
    (program := tw.compile(f"hf:{folder}")).save(folder / "bert.vmfb")
    return SimpleNamespace(program=program, reference=reference, file=folder / "bert.vmfb")


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    model = checkpoints.whisper(folder := tmp_path_factory.mktemp("whisper"))
    (program := tw.compile(f"hf:{folder}")).save(folder / "whisper.vmfb")
    extractor = hf.AutoFeatureExtractor.from_pretrained(folder)
    return SimpleNamespace(
        program=program, model=model, extractor=extractor, file=folder / "whisper.vmfb"
    )
