"""`hf:` sources against eager PyTorch in f32: a prompt, and then steps."""

import weakref

import complete_text
import numpy as np
import pytest
import torch

import tilewright as tw
import tiny
from support import exhaustive
from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.frontend.caching import Caching
from tilewright.frontend.export import export
from tilewright.frontend.hugging_face import checkpoints
from tilewright.frontend.hugging_face.import_language_model import wrap
from tilewright.frontend.sources import import_hugging_face

SLIDING = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": tiny.WINDOW,
}
CAPPED = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GEMMA_2 = "gemma2", torch.float32, SLIDING | CAPPED
OTHERS = [
    ("qwen2", torch.float16, SLIDING | {"use_sliding_window": True}),
    ("qwen3", torch.float32, {}),
    ("gemma", torch.float32, {"num_key_value_heads": 1}),
    ("gemma3_text", torch.bfloat16, SLIDING),
    ("gpt2", torch.float32, {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 24}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype", "settings"), OTHERS)
def test_the_trace_of_an_architecture_matches_eager(tmp_path, family, dtype, settings):
    tiny.model(family, **settings).to(dtype).save_pretrained(tmp_path)
    entry, _, _ = wrap(checkpoints.open_checkpoint(str(tmp_path)), Caching(context=24))
    traced = export(entry.model, entry.args, {}, entry.dynamic_shapes).module()
    tiny.assert_steps_like_eager(lambda *x: traced(*map(torch.from_numpy, x)), tiny.eager(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype", "settings"), [GEMMA_2, *exhaustive(*OTHERS)])
def test_an_architecture_matches_eager(tmp_path, family, dtype, settings):
    tiny.model(family, **settings).to(dtype).save_pretrained(tmp_path)
    program = tw.compile(f"hf:{tmp_path}")
    tiny.assert_steps_like_eager(program, tiny.eager(tmp_path))
    with pytest.raises(tw.UsageError, match="has no tokenizer, since the checkpoint had none"):
        tw.generate(program, "a text")
    assert len(list(tw.generate(program, [5], max_tokens=2, temperature=0).token_ids())) == 2


@pytest.mark.slow
def test_a_mixture_of_experts_reads_only_the_chosen_ones(tmp_path):
    tiny.model("qwen3_moe", **EXPERTS).bfloat16().save_pretrained(tmp_path)
    program = tw.compile(f"hf:{tmp_path}")
    tiny.assert_steps_like_eager(program, tiny.eager(tmp_path))
    with tw.trace() as trace:
        program(np.array([[5]]), np.array([13]))
    assert sum("mmt4d_Dx80x48_f32bf16" in each.name for each in trace.events) == 2
    one_matrix_of_each = 32 * 40 * 48 * 2
    work = [each for each in trace.events if each.command.name in ("LAUNCH", "COPY")]
    assert max(each.bytes or 0 for each in work) < one_matrix_of_each


@pytest.mark.slow
def test_a_llama_matches_eager(llama):
    tiny.assert_steps_like_eager(llama.program, llama.eager)


def test_the_cache_is_a_buffer_in_f32_for_each_layers_keys_and_values(llama):
    state = llama.program.signature.state
    assert [(each.dtype.numpy, each.shape) for each in state] == [
        (np.float32, (1, 2, llama.context, 16))
    ] * 2


def test_a_position_past_the_context_leaves_the_cache_whole(llama):
    tokens = np.array([[5, 6, 7]])
    llama.program(tokens[:, :2], np.arange(2))
    with pytest.raises(tw.RunError):
        llama.program(np.array([[9, 9]]), np.array([0, llama.context]))
    expected = llama.eager(torch.tensor(tokens)).logits[:, -1]
    np.testing.assert_allclose(llama.program(tokens[:, 2:], np.array([2])), expected, atol=1e-4)


def test_positions_need_not_be_consecutive(llama):
    tokens, order = np.array([[5, 6, 7, 8]]), np.array([2, 0, 1, 3])
    llama.program.reset()
    logits = llama.program(tokens[:, order], order)
    np.testing.assert_allclose(logits, llama.eager(torch.tensor(tokens)).logits[:, -1], atol=1e-4)


@pytest.mark.slow
def test_importing_keeps_tied_weights_once_in_16_bits_and_frees_the_model(llama, monkeypatch):
    models, load = [], checkpoints.Checkpoint.load

    def watched(*args):
        models.append(weakref.ref(model := load(*args)))
        return model

    monkeypatch.setattr(checkpoints.Checkpoint, "load", watched)
    with pipeline.compilation(Options()):
        unit = import_hugging_face(f"hf:{llama.folder}", Caching())
        assert models[0]() is None
        tables = [line for line in unit.text().splitlines() if "util.global private" in line]
    (embeddings,) = [line for line in tables if str(tiny.VOCABULARY) + "x" in line]
    assert "xbf16>" in embeddings


@pytest.mark.slow
def test_the_sample_wrapper_completes_a_text_as_eager_does(llama, capsys):
    complete_text.main(["the sky is", "--model", str(llama.folder), "--tokens", "6"])
    prompt = llama.tokenizer("the sky is").input_ids
    expected = llama.tokenizer.decode(prompt + llama.greedy(prompt, 6), skip_special_tokens=True)
    assert capsys.readouterr().out == expected + "\n"
