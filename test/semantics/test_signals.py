"""Complex tensors and Fourier transforms, against eager PyTorch."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from support import exhaustive
from tilewright.patterns import fourier

pytestmark = pytest.mark.slow


def complex_randn(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def assert_near(result, expected, share=1e-5):
    """Compares to within a share of the largest value, with which a transform's error scales."""
    for got, wanted in zip(result, expected, strict=True):
        tolerance = share * wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def test_complex_arguments_weights_state_and_results(tmp_path):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 5, dtype=torch.complex64)
            self.register_buffer("total", complex_randn(5))

        def forward(self, z, gain):
            y = self.linear(z).conj() * gain / (z[:, :5] + 2j)
            self.total += y.sum(0)
            return {"y": y, "angle": y.angle(), "total": self.total.abs()}

    model, rows = Mixer(), Dim("rows")
    shapes = {"z": {0: rows}, "gain": None}
    tw.compile(model, (complex_randn(3, 6), torch.randn(5)), dynamic_shapes=shapes).save(
        path := tmp_path / "mixer.vmfb"
    )
    program, gain = tw.load(path), torch.randn(5)
    for z in (complex_randn(4, 6), complex_randn(6, 1).mH):
        torch.testing.assert_close(program(z, gain), model(z, gain), atol=1e-4, rtol=1e-4)
    z = complex_randn(6, 2).T
    result = program(z.numpy(), gain.numpy())["y"]
    assert result.dtype == np.complex64
    np.testing.assert_allclose(result, model(z, gain)["y"].detach(), atol=1e-4)
    with pytest.raises(tw.ArgumentError, match=r"must be a complex tensor, got torch\.float32"):
        program(z.real, gain)


def test_pointwise_functions_on_the_axes_and_near_zero():
    parts = torch.tensor([-30, -2, -1, -1e-4, -0.0, 0, 1e-5, 0.5, 1, 3, 40])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    names = ["sqrt", "exp", "expm1", "log1p", "sin", "cos", "tan", "tanh", "abs", "angle", "sgn"]

    def everything(z):
        return {name: getattr(z, name)() for name in names} | {"quotient": z / (z.T + 7j)}

    results, exact = tw.compile(everything, (z,))(z), everything(z.cdouble())
    for name, result in results.items():
        wanted = exact[name].to(result.dtype)
        torch.testing.assert_close(
            result, wanted, atol=1e-10, rtol=1e-5, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pointwise_functions_are_finite_exactly_where_eager_is(dtype):
    """Includes `edge`, where exp overflows but its products with sin(0.78) and cos(0.78) do not."""
    largest = torch.finfo(dtype).max
    edge = np.log(largest) + 0.2
    sizes = torch.tensor([0, 0.78, 2, edge, edge + 0.7, 0.9 * largest, inf, nan], dtype=dtype)
    z = torch.complex(*torch.meshgrid(*2 * [torch.cat([sizes, -sizes])], indexing="ij"))
    names = ["sqrt", "log", "log1p", "exp", "expm1", "sinh", "cosh", "tanh", "sigmoid"]

    def everything(z, exponents):
        results = {name: getattr(z, name)() for name in names}
        results |= {f"z ** {each}": z**each for each in (-2, -1, -0.5, 0, 3)}
        return results | {"z ** w": z[..., None] ** exponents}

    arguments = z, torch.tensor([0, 0.25, -0.5 + 1j], dtype=z.dtype)
    results, expected = tw.compile(everything, arguments)(*arguments), everything(*arguments)
    for name, wanted in expected.items():
        result, is_finite = results[name], wanted.isfinite()
        assert torch.equal(result.isfinite(), is_finite), name
        halves = result[is_finite] / 2, wanted[is_finite] / 2  # Their lengths do not overflow.
        torch.testing.assert_close(*halves, atol=1e-30, rtol=1e-4, msg=f"{name}: {{}}".format)


def test_a_rotation_by_a_complex_product():
    def rotate(x, angle):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angle), angle)).flatten(-2)

    arguments = torch.randn(2, 5, 8), torch.randn(5, 4)
    torch.testing.assert_close(tw.compile(rotate, arguments)(*arguments), rotate(*arguments))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda z: z.prod(), "takes no complex numbers"),
        (lambda z: z.asin(), "takes no complex numbers"),
        (lambda z: z.mul_(2), "changes the complex 'z'"),
    ],
)
def test_what_has_no_complex_form_is_refused(function, reason):
    with pytest.raises(tw.CompileError, match=reason):
        tw.compile(function, (complex_randn(3),))


def transforms(x, z):
    return torch.fft.rfft(x), torch.fft.ifft(z, norm="ortho"), torch.fft.irfft(z, x.shape[-1])


# Two stages, and Bluestein's method. Then none, one, an odd one, three, and a prime in one stage.
@pytest.mark.parametrize("length", [400, 257, *exhaustive(1, 16, 45, 4096, 202)])
def test_transforms_of_any_length(length, together):
    def entry(length):
        return tw.Entry(transforms, (torch.randn(3, length), complex_randn(2, length)))

    case = together(entry)
    assert_near(case.program(*case.entry.args), transforms(*case.entry.args))


def test_the_arithmetic_grows_about_as_n_log_n():
    for power in range(1, 24):
        assert np.prod(radices := fourier.radices(2**power)) == 2**power
        assert sum(radices) <= 8 * (power + 2) // 3


def test_a_spectrogram_takes_any_number_of_frames_and_is_inverted():
    window = torch.hann_window(16)

    def function(wave):
        spectrum = torch.stft(wave, 16, 8, window=window, return_complex=True)
        return spectrum.abs().square(), torch.istft(spectrum * 0.5j, 16, 8, window=window)

    program = tw.compile(function, (torch.randn(2, 400),), dynamic_shapes=({1: Dim.AUTO},))
    for wave in (torch.randn(2, 400), torch.randn(2, 1003)):
        for results, expected in zip(program(wave), function(wave), strict=True):
            assert_near(results, expected)


def test_no_precision_rounds_a_transform():
    model, x = nn.Linear(256, 256), torch.randn(64, 256)
    program = tw.compile(lambda x: (torch.fft.rfft(x), model(x)), (x,), precision="int8")
    assert_near(program(x)[:1], [torch.fft.rfft(x)])
    assert sum(each.type.startswith("int8") for each in program.manifest.layers) == 1


def test_the_length_of_a_transform_must_be_static():
    with pytest.raises(tw.CompileError, match="length of a transform must be static"):
        tw.compile(lambda x: torch.fft.fft(x), (torch.randn(8),), dynamic_shapes=({0: Dim.AUTO},))
