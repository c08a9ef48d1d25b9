"""Tiny random Hugging Face models of each family, unmodified, against eager PyTorch.

BERT is not among them, since test_samples.py runs a real one at dynamic sizes.
"""

import pytest
import torch
import transformers as hf

import tilewright as tw
import zoo
from support import DYNAMIC

pytestmark = pytest.mark.slow

VOCABULARY = 100
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TEXT = ENCODER | {"vocab_size": VOCABULARY}
PATCHES = ENCODER | {"image_size": 32, "patch_size": 8}
# The first block halves the image and has a projection for its shortcut. The second has neither.
STAGES = {
    "embedding_size": 16,
    "hidden_sizes": [32],
    "depths": [2],
    "downsample_in_first_stage": True,
}


def tokens(batch, length):
    ids, mask = zoo.tokens(batch, length).tensors
    return zoo.Inputs((ids % VOCABULARY,), {"attention_mask": mask})


def images(batch, height, width):
    return zoo.Inputs((torch.randn(batch, 3, height, width),))


def check(model, example, dynamic_axes=(), others=()):
    model = zoo.randomize(model.eval(), example)
    shapes = [dict.fromkeys(dynamic_axes, DYNAMIC) for _ in example.tensors]
    program = tw.compile(model, example.args, example.kwargs, shapes if dynamic_axes else None)
    for inputs in (example, *others):
        with torch.no_grad():
            expected = model(*inputs.args, **inputs.kwargs)
        results = program(*inputs.args, **inputs.kwargs)
        assert list(results) == list(expected)
        for name, values in expected.items():
            scale = values.abs().max().item()
            assert scale > 0.01
            torch.testing.assert_close(results[name], values, rtol=0, atol=1e-4 * scale)


def test_distilbert():
    config = hf.DistilBertConfig(
        vocab_size=VOCABULARY, dim=32, hidden_dim=72, n_heads=2, n_layers=1
    )
    check(hf.DistilBertModel(config), tokens(2, 19))


def test_mpnet():
    check(hf.MPNetModel(hf.MPNetConfig(**TEXT)), tokens(2, 19))


def test_llama_with_grouped_heads_and_dynamic_length():
    settings = TEXT | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**settings, use_cache=False))
    check(model, tokens(2, 12), (1,), [tokens(2, 3), tokens(2, 37)])


def test_vit_with_dynamic_batch():
    model = hf.ViTForImageClassification(hf.ViTConfig(**PATCHES, num_labels=10))
    check(model, images(2, 32, 32), (0,), [images(1, 32, 32), images(5, 32, 32)])


def test_dinov2_with_interpolated_positions():
    check(hf.Dinov2Model(hf.Dinov2Config(**PATCHES)), images(1, 24, 40))


def test_whisper_encoder():
    config = hf.WhisperConfig(
        d_model=32,
        encoder_attention_heads=2,
        encoder_ffn_dim=72,
        encoder_layers=1,
        max_source_positions=25,
        num_mel_bins=10,
    )
    encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    check(encoder, zoo.Inputs((torch.randn(1, 10, 50),)))


def test_resnet_with_bottlenecks():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES, num_labels=10))
    check(model, images(1, 56, 56))


def test_resnet_with_dynamic_batch_and_image_size():
    model = hf.ResNetModel(hf.ResNetConfig(**STAGES, layer_type="basic"))
    check(model, images(2, 64, 48), (0, 2, 3), [images(1, 32, 32), images(3, 45, 71)])


def test_regnet():
    check(hf.RegNetModel(hf.RegNetConfig(**STAGES, groups_width=8)), images(2, 32, 32))


def test_mobilenet_v2():
    """Its configuration has no depth, so a strided, a residual and a dilated block are picked."""
    config = hf.MobileNetV2Config(depth_multiplier=0.25, output_stride=8, finegrained_output=False)
    model = hf.MobileNetV2Model(config)
    model.layer = torch.nn.ModuleList(model.layer[at] for at in (0, 1, 2, 5, 6))
    model.conv_1x1 = torch.nn.Identity()
    assert model.layer[-1].conv_3x3.convolution.dilation == (2, 2)
    check(model, images(1, 48, 48))


def test_efficientnet():
    config = hf.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 6],
        hidden_dim=1280,
    )
    check(hf.EfficientNetModel(config), images(2, 32, 32))


def test_convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 40], depths=[1, 1])
    check(hf.ConvNextModel(config), images(1, 56, 56))
