"""Small linear algebra and special functions, against eager PyTorch in f64."""

import pytest
import torch
from torch import linalg, special
from torch.export import Dim

import tilewright as tw
from support import exhaustive

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, *exhaustive(4)])
def test_a_dynamic_batch_of_matrices_that_need_pivoting(size):
    def everything(a, b):
        spread = a @ a.mT + torch.eye(size)
        return (
            *(linalg.det(a), *linalg.slogdet(a), linalg.inv(a), linalg.solve(a, b)),
            *(linalg.cholesky(spread), linalg.solve_triangular(spread, b, upper=True)),
        )

    def arguments(count):
        a = torch.randn(count, size, size, dtype=torch.float64)
        a[:, 0, 0] = 0
        return a, torch.randn(count, size, 2, dtype=torch.float64)

    rows = {0: Dim("rows")}
    program = tw.compile(everything, arguments(3), dynamic_shapes=(rows, rows))
    for given in (arguments(1), arguments(4), arguments(37)):
        torch.testing.assert_close(program(*given), everything(*given))


def test_a_singular_matrix_has_a_determinant_and_no_inverse():
    def function(a, b, c):
        return linalg.det(a), linalg.inv(b), linalg.cholesky(c)

    singular, eye = torch.tensor([[0.0, 1], [0, 2]]), torch.eye(2)
    program = tw.compile(function, (singular, eye, eye))
    assert program(singular, eye, eye)[0] == 0
    with pytest.raises(tw.RunError, match=r"test_mathematics.py:\d+: linalg.inv: .* singular"):
        program(eye, singular, eye)
    with pytest.raises(tw.RunError, match="not positive-definite"):
        program(eye, eye, -eye)


def test_a_large_matrix_is_refused():
    with pytest.raises(tw.CompileError, match="static size of at most 32 rows"):
        tw.compile(lambda a: linalg.inv(a), (torch.eye(33),))


def test_special_functions_over_their_whole_range():
    names = ["i0e", "i1", "i1e", "erfcx", "log_ndtr", "bessel_j0", "spherical_bessel_j0"]
    names += ["bessel_j1", "bessel_y0", "bessel_y1", "modified_bessel_i0"]

    def everything(x, p):
        return {name: getattr(special, name)(x) for name in names} | {"ndtri": special.ndtri(p)}

    sizes = torch.cat([torch.logspace(-8, 2.5, 300), torch.linspace(0, 25, 300)]).double()
    tiny = torch.logspace(-300, 0, 600, dtype=torch.float64) / 2
    x, p = torch.cat([sizes, -sizes]), torch.cat([tiny, 1 - tiny, torch.tensor([0, -1, 2])])
    results, expected = tw.compile(everything, (x, p))(x, p), everything(x, p)
    # From 5 to 25, PyTorch's own J and Y are good to about seven digits.
    for name, result in results.items():
        floor = 1e-6 if name.startswith("bessel") else 1e-300
        torch.testing.assert_close(
            result,
            expected[name],
            rtol=1e-10,
            atol=floor,
            equal_nan=True,
            msg=f"{name}: {{}}".format,
        )
