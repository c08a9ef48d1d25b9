"""Layers of `torch.nn` in all their modes, compiled once and called at several sizes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from support import DYNAMIC, exhaustive
from together import compiled

pytestmark = pytest.mark.slow
BOTH = (False, True)


def padding(x):
    modes = ("constant", "reflect", "replicate", "circular")
    return [F.pad(x, widths, mode) for mode in modes for widths in ((1, 2, 3, 0), (-1, 2, 0, -2))]


def pooling(x):
    return [
        *(F.max_pool2d(x, 3, 2, 1, gap, ceil, True) for gap, ceil in ((1, False), (2, True))),
        *(F.avg_pool2d(x, 3, 2, 1, ceil, pad) for ceil, pad in itertools.product(BOTH, BOTH)),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (None, 2))),
        *(F.adaptive_max_pool2d(x, (3, 5), True), F.lp_pool2d(x, 2, 2)),
        *(F.max_pool3d(x, 2), F.avg_pool3d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 4, 3)),
    ]


def interpolation(x):
    smooth = itertools.product(("bilinear", "bicubic"), BOTH, BOTH)
    modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")]
    modes += [{"mode": m, "align_corners": a, "antialias": anti} for m, a, anti in smooth]
    return [
        *(F.interpolate(x, (5, 13), **mode) for mode in modes),
        *(F.interpolate(x, scale_factor=(1.7, 0.6), **mode) for mode in modes),
        F.interpolate(x[0], scale_factor=2, mode="linear"),
        F.interpolate(x[None], (3, 4, 5), mode="trilinear"),
    ]


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(4, 6, 3, 2, 1, groups=2),
                nn.Conv2d(4, 8, (2, 3), padding="same", dilation=2, groups=4),
                nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular", bias=False),
                nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
                nn.ConvTranspose2d(4, 2, (1, 4), 3, (0, 4), dilation=2),
            ]
        )
        self.line, self.volume = nn.ConvTranspose1d(4, 4, 2, 2, groups=4), nn.Conv3d(1, 2, 2)

    def forward(self, x):
        return [*(each(x) for each in self.layers), self.line(x[:, :, 0]), self.volume(x[:, None])]


@pytest.mark.parametrize(
    ("make", "dynamic"),
    [
        *((padding, True), (pooling, False), (Convolutions, False)),
        *exhaustive((padding, False), (pooling, True), (Convolutions, True)),
        *exhaustive((interpolation, False), (interpolation, True)),
    ],
)
def test_images(make, dynamic):
    model = make() if isinstance(make, type) else make
    shapes = (dict.fromkeys((0, 2, 3), DYNAMIC),) if dynamic else None
    program = tw.compile(model, (torch.ones(2, 4, 11, 14),), None, shapes)
    for shape in [(2, 4, 11, 14), *[(1, 4, 16, 9), (3, 4, 13, 24)] * dynamic]:
        x = torch.randn(shape)
        with torch.no_grad():
            torch.testing.assert_close(program(x), model(x), rtol=1e-4, atol=1e-4)


SEQUENCE_LAYERS = {
    "GRU": lambda: nn.GRU(4, 6),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "LSTM": lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
    "RNN": lambda: nn.RNN(4, 6, 2, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", ["GRU", "encoder", *exhaustive("LSTM", "RNN")])
@compiled(
    lambda name: tw.Entry(
        SEQUENCE_LAYERS[name]().eval(), (torch.ones(2, 5, 4),), None, ({1: DYNAMIC},)
    )
)
def test_sequences_with_a_dynamic_batch(name, case):
    assert not case.program.signature.state
    for x in (torch.randn(2, 1, 4), torch.randn(2, 9, 4)):
        with torch.no_grad():
            torch.testing.assert_close(case.program(x), case.entry.model(x))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@compiled(lambda cell: tw.Entry(cell(4, 6), (torch.ones(3, 4),)))
def test_recurrent_cells(cell, case):
    x = torch.randn(3, 4)
    torch.testing.assert_close(case.program(x), case.entry.model(x))


@compiled(
    lambda: tw.Entry(
        lambda x: x.cumsum(-1), (torch.empty(2, 16, 32, 16, 8),), None, ({0: DYNAMIC},)
    )
)
def test_a_running_sum_with_many_leading_axes(program):
    x = torch.randn(2, 16, 32, 16, 8)
    torch.testing.assert_close(program(x), x.cumsum(-1))


@compiled(
    lambda: tw.Entry(lambda x: x.sort(stable=True, descending=True), (torch.empty(2, 300_001),))
)
def test_a_long_sort_is_stable(program):
    x = torch.randint(1000, (2, 300_001)).float()
    torch.testing.assert_close(program(x), x.sort(stable=True, descending=True))


def uses_a_range_twice(x):
    steps = torch.arange(x.shape[0])
    wide = x.half().float()
    return steps[1:].sum() + (steps * x[0]).sum(), wide @ wide + wide


@compiled(lambda: tw.Entry(uses_a_range_twice, (torch.ones(5, 5),)))
def test_a_range_that_is_both_computed_in_place_and_read_from_memory(program):
    x = torch.randn(5, 5)
    torch.testing.assert_close(program(x), uses_a_range_twice(x))


@compiled(lambda: tw.Entry(lambda xs: sum(xs), (list(torch.ones(70, 3)),)))
def test_a_sum_of_many_arguments(program):
    """IREE would fuse them all into a dispatch with more buffers than one can have."""
    xs = list(torch.randn(70, 3))
    torch.testing.assert_close(program(xs), sum(xs))


def reduces_a_broadcast(x, y):
    return y.expand(x.shape[0], -1).sum(), torch.arange(x.shape[0]).max()


@compiled(
    lambda: tw.Entry(
        reduces_a_broadcast, (torch.ones(20_000), torch.ones(3)), None, ({0: DYNAMIC}, None)
    )
)
def test_a_reduction_of_a_broadcast(program):
    x, y = torch.ones(20_000), torch.ones(3)
    torch.testing.assert_close(program(x, y), reduces_a_broadcast(x, y))


def test_padding_the_result_of_a_layer():
    """IREE would write the layer's result straight into the padded tensor, along the wrong axes."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1)).eval()
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(tw.compile(model, (x,))(x), model(x))


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": "nearest"}, {"mode": "nearest-exact"}),
        *exhaustive({"mode": "bilinear"}, {"mode": "bilinear", "antialias": True}),
    ],
    ids=str,
)
def test_a_factor_that_leaves_a_size_as_it_is_or_doubles_it(settings, together):
    """Which of its kernels eager PyTorch takes depends on the size and the layout."""

    def entry(settings):
        def function(small, wide):
            last = wide.contiguous(memory_format=torch.channels_last)
            return [
                F.interpolate(x, scale_factor=factors, **settings)
                for x in (small, wide, last)
                for factors in ((2.3, 1.1), (1.4, 2.1))
            ]

        return tw.Entry(function, (torch.randn(1, 1, 2, 7), torch.randn(1, 4, 2, 140)))

    case = together(entry)
    args = case.entry.args
    torch.testing.assert_close(case.program(*args), case.entry.model(*args), atol=1e-4, rtol=0)


@pytest.mark.parametrize("checks", BOTH)
def test_an_encoder_gives_zeros_for_padding_that_comes_last(checks, together):
    x, last = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])

    def entry(checks):
        layer, norm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LayerNorm(8)
        nn.init.normal_(norm.bias)
        # With the check, this is the stock encoder, which has no final norm.
        encoder = nn.TransformerEncoder(layer, 1, None if checks else norm, mask_check=checks)
        return tw.Entry(encoder.eval().requires_grad_(False), (x,), {"src_key_padding_mask": last})

    case = together(entry)
    program, encoder = case.program, case.entry.model
    for padding in (last, last.roll(-1, 1)):
        keywords = {"src_key_padding_mask": padding}
        torch.testing.assert_close(program(x, **keywords), encoder(x, **keywords))


@pytest.mark.parametrize(
    ("is_norm_first", "activation"), [(False, "relu"), *exhaustive((True, "gelu"))]
)
def test_an_encoder_layers_fast_path_under_torch_compile(is_norm_first, activation):
    settings = {"batch_first": True, "norm_first": is_norm_first, "activation": activation}
    layer = nn.TransformerEncoderLayer(8, 2, 16, **settings).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x, padding, causal):
        attended = layer.self_attn(x, x, x, key_padding_mask=padding)
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, causal), *attended

    compiled = torch.compile(function, backend="tilewright", options={"fallback": False})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, padding, causal), function(x, padding, causal))
