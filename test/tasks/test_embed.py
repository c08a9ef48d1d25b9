"""`embed`, against sentence-transformers on tiny random checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import checkpoints
import tilewright as tw
from checkpoints import LIMIT, saved, texts
from support import exhaustive, run_without_torch
from tilewright.frontend.hugging_face import import_embedder
from tilewright.frontend.hugging_face.checkpoints import open_checkpoint
from tilewright.frontend.hugging_face.sentence_modules import Head
from tilewright_runtime.tasks.embed import pack

pytestmark = pytest.mark.slow


def test_every_pooling_with_a_layer_a_norm_and_a_prompt(bert):
    given = texts(60)
    np.testing.assert_allclose(
        tw.embed(bert.program, iter(given)), bert.reference.encode(given), atol=1e-5
    )
    own = tw.embed(bert.program, ["", "sky"], prompt="")
    np.testing.assert_allclose(own, bert.reference.encode(["", "sky"], prompt=""), atol=1e-5)
    assert tw.embed(bert.program, []).shape == (0, 24)


def test_a_long_text_is_cut_with_a_notice(bert):
    given = ["a", "sky " * 500, "sun " * 500]
    with pytest.warns(
        tw.TruncationWarning, match=f"text 1 was cut .* {LIMIT} tokens, and so were 1"
    ):
        vectors = tw.embed(bert.program, given)
    np.testing.assert_allclose(vectors, bert.reference.encode(given), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [("sky", r"write \[text\]"), (["a", 3], "text 1 is a int"), (["\udc80"], "not valid Unicode")],
)
def test_what_is_no_text_is_refused(bert, given, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.embed(bert.program, given)


FAMILIES = [
    ("roberta", "cls", {"pad_token_id": 1}, True),
    ("distilbert", "mean", {}, True),
    ("qwen3", "lasttoken", {"num_key_value_heads": 1, "head_dim": 16}, True),
    ("modernbert", "mean", {"num_hidden_layers": 2, "local_attention": 8}, True),
    ("convbert", "mean", {"embedding_size": 32}, False),
]


@pytest.mark.parametrize(("family", "pooling", "settings", "is_packed"), FAMILIES)
def test_the_way_of_packing_gives_each_text_its_vector(
    tmp_path, family, pooling, settings, is_packed
):
    reference, given = saved(tmp_path, family, pooling, settings=settings), texts(3)
    model = open_checkpoint(name := str(tmp_path)).load()
    packed = import_embedder._packed(name, model, Head(name, None), LIMIT)
    assert (packed.apart is not import_embedder._Apart.NOT) == is_packed
    tokens = reference.tokenizer(given := given[: 3 if is_packed else 1]).input_ids
    vectors = packed(*map(torch.from_numpy, pack(tokens)))
    np.testing.assert_allclose(vectors, reference.encode(given, batch_size=1), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "pooling", "settings", "is_packed"),
    [("mpnet", "mean", {"pad_token_id": 1}, True), *exhaustive(*FAMILIES)],
)
def test_texts_are_packed_where_the_model_allows(tmp_path, family, pooling, settings, is_packed):
    reference, given = saved(tmp_path, family, pooling, settings=settings), texts(20)
    program = tw.compile(f"hf:{tmp_path}")
    with tw.trace() as trace:
        vectors = tw.embed(program, given)
    assert (trace.events[-1].call < len(given)) == is_packed
    np.testing.assert_allclose(vectors, reference.encode(given, batch_size=1), atol=2e-4)


def test_modules_that_we_lack_are_named(tmp_path):
    saved(tmp_path, "bert", "mean", checkpoints.sentence_modules().LayerNorm(32))
    with pytest.raises(tw.CompileError, match="the type LayerNorm is not supported"):
        tw.compile(f"hf:{tmp_path}")


def test_a_checkpoint_without_a_task_compiles_as_its_forward_pass(tmp_path, tilewright):
    checkpoints.encoder(tmp_path, "bert")
    assert "give --input" in tilewright("compile", f"hf:{tmp_path}", "-o", "x.vmfb", status=1).err
    tilewright("compile", f"hf:{tmp_path}", "--input", "i64[1,length]", "-o", "x.vmfb")
    tokens, model = torch.tensor([[5, 6, 7]]), checkpoints.hf.AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(tw.load("x.vmfb")(tokens).pooler_output, model(tokens).pooler_output)


def test_the_verb_reads_lines_as_they_are_saved_and_survives_a_bad_file(bert, tilewright):
    given = [*texts(300), "sky " * 500]
    Path("a.txt").write_text(" \n\n".join(given[:290]), "utf-8-sig", newline="\r\n")
    Path("wide.txt").write_text("sky", "utf-16")
    Path("b.txt").write_text("\n".join(given[290:]) + "\n")
    errors = tilewright(
        "embed", bert.file, "a.txt", "wide.txt", "b.txt", "-o", "v.npy", status=1
    ).err
    assert (
        "wide.txt: it is not UTF-8" in errors
        and f"b.txt:11 is cut at the limit of {LIMIT}" in errors
    )
    expected = bert.reference.encode([each.strip() for each in given])
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)
    tilewright("embed", bert.file, "gone.txt", "-o", "v.npy", status=1)
    assert len(np.load("v.npy")) == len(given)
    found = json.loads(
        tilewright("profile", bert.file, "--texts", "a.txt", "--json", "--seconds", 0.01).out
    )
    parts = [*found["inside"], *found["outside"]]
    assert sum(each["seconds"] for each in parts) == pytest.approx(found["seconds"])


def test_the_verb_needs_only_the_runtime(bert, tmp_path):
    (tmp_path / "texts.txt").write_text("the sky")
    run_without_torch("embed", bert.file, tmp_path / "texts.txt", "-o", tmp_path / "v.npy")
    expected = bert.reference.encode(["the sky"])
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-5)
