"""What an `hf:` source refuses, and how."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers as hf

import tilewright as tw
import tiny
from checkpoints import restate
from tilewright_runtime.tasks.text.description import Description

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


@pytest.mark.parametrize(
    "config",
    [
        hf.BertConfig(architectures=["BertForMaskedLM"]),
        hf.LlamaConfig(architectures=["LlamaForSequenceClassification"]),
        hf.ResNetConfig(),
    ],
    ids=lambda config: config.model_type,
)
def test_other_models_are_refused_before_their_weights_are_read(tmp_path, config):
    config.save_pretrained(tmp_path)
    with pytest.raises(tw.CompileError, match="not a causal language model: it is a"):
        tw.compile(f"hf:{tmp_path}")


def test_an_encoder_with_a_causal_class_is_refused(tmp_path):
    hf.BertLMHeadModel(hf.BertConfig(**ENCODER, initializer_range=0.3)).save_pretrained(tmp_path)
    with pytest.raises(tw.CompileError, match=r"not a causal .* depend on later tokens"):
        tw.compile(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "needs a cache of keys and values"),
        ("gpt_neo", {"attention_types": [[["local"], 1]]}, "needs a cache of a fixed size"),
    ],
)
def test_other_caches_are_refused(tmp_path, family, settings, reason):
    sizes = {"num_layers": 1, "num_heads": 2} if family == "gpt_neo" else {"num_hidden_layers": 1}
    config = hf.AutoConfig.for_model(family, hidden_size=16, vocab_size=32, **sizes, **settings)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(tw.CompileError, match=reason):
        tw.compile(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_hidden_layers": 2}, r"lacks 9 of the weights .* such as model.layers.1"),
        ({"hidden_size": 64}, "cannot load the weights"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already quantized"),
        ({"model_type": "unheard-of"}, "cannot read the configuration"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(llama, tmp_path, changes, reason, capfd):
    shutil.copy(llama.folder / "model.safetensors", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((llama.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(tw.CompileError, match=reason):
        tw.compile(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("file", "stated", "named"),
    [
        ("generation_config.json", {"guidance_scale": 2.0}, "guidance_scale=2.0"),
        ("generation_config.json", {"bad_words_ids": [[5, 6]]}, "bad_words_ids=[[5, 6]]"),
        ("generation_config.json", {"num_beams": 4, "do_sample": True}, "num_beams=4"),
        ("generation_config.json", {"do_sample": True, "typical_p": 0.2}, "typical_p=0.2"),
        ("generation_config.json", {"do_sample": True, "top_p": 7}, "top_p=7"),
        ("generation_config.json", {"_from_model_config": True, "new": 0, "none": []}, "new=0"),
        ("config.json", {"encoder_no_repeat_ngram_size": 3}, "encoder_no_repeat_ngram_size=3"),
        ("tokenizer_config.json", {"shouts": True, "return_tensors": "pt"}, "shouts=True"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(llama, tmp_path, file, stated, named):
    folder = shutil.copytree(llama.folder, tmp_path / "copy")
    restate(folder / file, **stated)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    with pytest.raises(tw.CompileError, match=re.escape(f"cannot follow: {named} in {file}. To")):
        tw.compile(f"hf:{folder}")


def test_a_missing_model_is_a_usage_error(tmp_path, monkeypatch):
    def absent(name, **_):
        raise OSError(f"{name} is not a valid model identifier")

    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", absent)
    for name, reason in [
        ("", "name a model"),
        (tmp_path / "missing", "no such folder"),
        (tmp_path, "has no config.json"),
        ("owner/model", "cannot find the model owner/model"),
    ]:
        with pytest.raises(tw.UsageError, match=reason):
            tw.compile(f"hf:{name}")


def test_the_context_must_fit_a_table_of_positions(tmp_path):
    hf.GPT2Config(n_positions=24).save_pretrained(tmp_path)
    for context, reason in [(25, "past the 24 positions"), (0, "at least"), (8.0, "an integer")]:
        with pytest.raises(tw.UsageError, match=reason):
            tw.compile(f"hf:{tmp_path}", context=context)


@pytest.mark.slow
def test_a_checkpoint_keeps_its_mixed_types_its_settings_and_the_limit_of_long_rope(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    sizes = {"original_max_position_embeddings": 13, "rope_parameters": rope, "hidden_size": 64}
    model = tiny.model("phi3", **sizes)
    for each in model.parameters():
        each.data = each.data.bfloat16() if each.dim() > 1 else each.data
    model.generation_config.update(repetition_penalty=1.1)
    model.save_pretrained(tmp_path)
    settings = tmp_path / "generation_config.json"
    settings.write_text(settings.read_text(), "utf-8-sig", newline="\r\n")
    with pytest.raises(tw.UsageError, match=r"past the 13 positions .*LongRoPE"):
        tw.compile(f"hf:{tmp_path}", context=14)
    program = tw.compile(f"hf:{tmp_path}")
    tiny.assert_steps_like_eager(program, tiny.eager(tmp_path))
    assert all("bf16" in each.type for each in program.manifest.weights if each.bytes > 4096)
    description = Description.from_attachments(program.attachments)
    assert (description.context, description.defaults.repetition_penalty) == (13, 1.1)
    settings.write_text("{'top_k': 3}")
    with pytest.raises(tw.CompileError, match=r"cannot read the generation_config\.json"):
        tw.compile(f"hf:{tmp_path}")


def test_a_pickle_in_a_checkpoint_runs_no_code(llama, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    shutil.copy(llama.folder / "config.json", tmp_path)
    torch.save({"lm_head.weight": Marker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tw.CompileError, match="cannot load the weights"):
        tw.compile(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_options_for_other_sources_do_not_mix(llama):
    with pytest.raises(tw.UsageError, match="context sizes the cache of an hf: source"):
        tw.compile(torch.relu, (torch.ones(2),), context=16)
    with pytest.raises(tw.UsageError, match="has its own inputs"):
        tw.compile(f"hf:{llama.folder}", (torch.ones(2),))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(tw.CompileError, match=r"needs the package transformers.*\[hf\]"):
        tw.compile(f"hf:{tmp_path}")
