"""The samples that run whole models."""

import classify_image
import numpy as np
import pytest
import sentence_similarity
import torch
import transformers as hf
from PIL import Image

import zoo


@pytest.mark.slow
def test_minilm_ranks_sentences_and_matches_eager_at_every_size(capsys, monkeypatch):
    made, original = [], sentence_similarity.compile_embedder

    def kept(encoder, max_length):
        made.append((sentence_similarity.Embedder(encoder), original(encoder, max_length)))
        return made[-1][1]

    monkeypatch.setattr(sentence_similarity, "compile_embedder", kept)
    sentences = ["Stocks fell.", "Knead the dough, then put the loaf in the oven.", "", "la " * 600]
    sentence_similarity.main(["How do I bake bread?", *sentences])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(sentences)
    assert lines[0].endswith(sentences[1])
    ((eager, program),) = made
    for size in [(1, 1), (1, 16), (3, 50)]:
        tensors = zoo.tokens(*size).tensors
        torch.testing.assert_close(program(*tensors), eager(*tensors), rtol=0, atol=1e-5)


@pytest.fixture
def picture(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 4), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


@pytest.mark.slow
def test_an_image_gets_eagers_labels(picture, tmp_path, capsys):
    labels = dict(enumerate(["cat", "dog", "fox", "owl"]))
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=labels)
    model = zoo.randomize(hf.ResNetForImageClassification(config), zoo.images(2, 32))
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    classify_image.main([str(picture), "--model", str(tmp_path / "model"), "--top", "3"])
    logits = model(**processor(Image.open(picture).convert("RGB"), return_tensors="pt")).logits
    chances, best = logits[0].softmax(-1).topk(3)
    rows = [line.split("%") for line in capsys.readouterr().out.splitlines()]
    assert [label.strip() for _, label in rows] == [labels[each] for each in best.tolist()]
    assert [float(percent) / 100 for percent, _ in rows] == pytest.approx(
        chances.tolist(), abs=1e-3
    )


def test_sixteen_bit_levels_are_scaled(tmp_path):
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "grey.png")
    assert classify_image.read_image(tmp_path / "grey.png").getpixel((0, 0)) == (100, 100, 100)


def test_bad_files_are_named(picture, tmp_path):
    (tmp_path / "text.jpg").write_text("no image")
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:200])
    for name, reason in [
        ("missing.png", "No such file"),
        ("text.jpg", "not an image"),
        ("cut.png", "truncated"),
        ("", "Is a directory"),
    ]:
        with pytest.raises(SystemExit, match=f"cannot read .*{name}: .*{reason}"):
            classify_image.main([str(tmp_path / name)])
    with pytest.raises(SystemExit, match="cannot load the model"):
        classify_image.main([str(picture), "--model", str(tmp_path)])
