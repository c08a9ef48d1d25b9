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
def bert(made_once):
    modules = checkpoints.sentence_modules()
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    layers = modules.Dense(32 * len(modes), 24), modules.Normalize()
    prompt = {"prompts": {"query": "the sun:"}, "default_prompt_name": "query"}

    def fill(folder):
        checkpoints.saved(folder, "bert", modes, *layers, **prompt)
        tw.compile(f"hf:{folder}").save(folder / "bert.vmfb")

    file = made_once("bert", fill) / "bert.vmfb"
    reference = checkpoints.sentence_model(str(file.parent))
    return SimpleNamespace(program=tw.load(file), reference=reference, file=file)


@pytest.fixture(scope="session")
def whisper(made_once):
    def fill(folder):
        checkpoints.whisper(folder)
        tw.compile(f"hf:{folder}").save(folder / "whisper.vmfb")

    file = (folder := made_once("whisper", fill)) / "whisper.vmfb"
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder).requires_grad_(False)
    extractor = hf.AutoFeatureExtractor.from_pretrained(folder)
    return SimpleNamespace(program=tw.load(file), model=model, extractor=extractor, file=file)
