"""Determinants, inverses and solutions of batches of small matrices, by LAPACK's algorithms.

Each column is a step of pointwise operators on the whole batch, and the steps are unrolled.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright.frontend.decompositions.registry import (
    aten,
    decomposes,
    doubled,
    positions,
    take_along,
    widened,
)
from tilewright.frontend.recording import control, primitives
from tilewright.frontend.recording.control import Carried
from tilewright.frontend.recording.symbols import Size, static

# Compile time grows with the order.
MAX_ORDER = 32
# For a matrix whose norm is at most 1, later terms of the exponential's series vanish in f64.
_TERMS = 18


def _order(matrix: Tensor) -> int:
    """Returns the number of elimination steps. Refuses a matrix that is dynamic or too large."""
    sides = [static(each) or 0 for each in matrix.shape[-2:]]
    if None in map(static, matrix.shape[-2:]) or min(sides) > MAX_ORDER:
        raise NotImplementedError(f"a matrix needs a static size of at most {MAX_ORDER} rows")
    return min(sides)


def _row_and_column_indices(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return positions(matrix.shape[-2], 0, 2), positions(matrix.shape[-1], 1, 2)


def _row(matrix: Tensor, at: int) -> Tensor:
    return matrix.narrow(-2, at, 1)


def _column(matrix: Tensor, at: int) -> Tensor:
    return matrix.narrow(-1, at, 1)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def _first_failure(has_failed: Tensor) -> Tensor:
    """Returns LAPACK's `info`: the first step that failed, counted from 1, or else 0."""
    count = has_failed.shape[-1]
    steps = torch.where(has_failed, primitives.iota(count), count)
    return ((primitives.reduce(steps, [steps.dim() - 1], "minimum", count) + 1) % (count + 1)).int()


def _with_rows_swapped(matrix: Tensor, one: int, other: Tensor) -> Tensor:
    """Swaps row `one` of each matrix with its row `other`, an index tensor of shape [..., 1, 1]."""
    rows = _row_and_column_indices(matrix)[0]
    sources = torch.where(rows == one, other, torch.where(rows == other, one, rows))
    return take_along(matrix, matrix.dim() - 2, sources.expand(matrix.shape))


def _eliminate(matrix: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Returns L and U in one matrix, and the pivots from 1. Extra columns B come out as L⁻¹PB."""
    rows, columns = _row_and_column_indices(matrix)
    pivots = matrix.new_zeros([*matrix.shape[:-2], steps], dtype=torch.int32)
    for step in range(steps):
        column = _column(matrix, step)
        sizes = column.real.abs() + column.imag.abs() if column.is_complex() else column.abs()
        chosen = sizes.masked_fill(rows < step, -1).argmax(-2, keepdim=True)
        pivots = pivots.where(primitives.iota(steps) != step, chosen[..., 0].int() + 1)
        matrix = _with_rows_swapped(matrix, step, chosen)
        pivot = _row(_column(matrix, step), step)
        factors = _column(matrix, step) / pivot.masked_fill(pivot == 0, 1)
        reduced = torch.where(columns == step, factors, matrix - factors * _row(matrix, step))
        matrix = torch.where((rows > step) & (columns >= step), reduced, matrix)
    return matrix, pivots


def _substitute(matrix: Tensor, b: Tensor, is_upper: bool, is_unit: bool = False) -> Tensor:
    """Solves a triangular system by substitution, reading only that triangle of the matrix."""
    steps, rows = range(_order(matrix)), _row_and_column_indices(b)[0]
    b = b.expand(*torch.broadcast_shapes(matrix.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    for step in reversed(steps) if is_upper else steps:
        column = _column(matrix, step)
        solved = _row(b, step) if is_unit else _row(b, step) / _row(column, step)
        is_open = rows < step if is_upper else rows > step
        b = torch.where(is_open, b - column * solved, solved.where(rows == step, b))
    return b


@decomposes(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    problem = "is not positive-definite" if "cholesky" in name else "is singular"
    primitives.check(info == 0, f"{name}: a matrix {problem}")


@decomposes(aten.linalg_lu_factor_ex.default)
def factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    if not pivot:
        raise NotImplementedError("a factorization without pivots does not exist on the CPU")
    factors, pivots = _eliminate(a, _order(a))
    return factors, pivots, _checked(_diagonal(factors) == 0, "linalg.lu_factor", check_errors)


def _checked(has_failed: Tensor, name: str, is_checked: bool) -> Tensor:
    info = _first_failure(has_failed)
    if is_checked:
        check_errors(info, name)
    return info


def _product(x: Tensor) -> Tensor:
    total = x.new_ones(x.shape[:-1])
    for each in x.unbind(-1):
        total = total * each
    return total


def _sign_of(pivots: Tensor) -> Tensor:
    return 1 - (pivots != primitives.iota(pivots.shape[-1]) + 1).sum(-1) % 2 * 2


@decomposes(aten._linalg_det.default)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    factors, pivots, _ = factor(a)
    return _product(_diagonal(factors)) * _sign_of(pivots), factors, pivots


@decomposes(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    factors, pivots, _ = factor(a)
    diagonal = _diagonal(factors)
    sign = _product(diagonal.sgn()) * _sign_of(pivots)
    return sign, diagonal.abs().log().sum(-1), factors, pivots


def _permutation(pivots: Tensor, order: Size, is_inverse: bool = False) -> Tensor:
    """Returns the original index of each row after the pivots' swaps, as [..., order, 1]."""
    primitives.check((pivots > 0) & (pivots <= order), f"a pivot is not from 1 to {order}")
    sources, steps = positions(order, 0, 2).expand(*pivots.shape[:-1], order, 1), pivots.shape[-1]
    for step in reversed(range(steps)) if is_inverse else range(steps):
        sources = _with_rows_swapped(sources, step, pivots[..., step, None, None].long() - 1)
    return sources


@decomposes(aten.lu_unpack.default)
def unpack_factors(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    steps, rows, nothing = _order(factors), factors.shape[-2], factors.new_zeros(0)
    lower, upper = factors.narrow(-1, 0, steps), factors.narrow(-2, 0, steps)
    swaps = _permutation(pivots, rows).mT == positions(rows, 0, 2) if unpack_pivots else nothing
    if not unpack_data:
        return swaps.to(factors.dtype), nothing, nothing
    return swaps.to(factors.dtype), lower.tril(-1) + _identity(lower), upper.triu()


@decomposes(aten.linalg_lu.default)
def lower_and_upper(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    return unpack_factors(*factor(a, pivot=pivot)[:2])


@decomposes(aten.linalg_lu_solve.default)
def solve_factored(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return solve_factored(factors, pivots, b.mH, adjoint=not adjoint).mH
    sources = _permutation(pivots, _order(factors), is_inverse=adjoint)
    shape = [*torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), *b.shape[-2:]]

    def permuted(x: Tensor) -> Tensor:
        return take_along(x.expand(shape), len(shape) - 2, sources.expand(shape))

    if adjoint:
        return permuted(_substitute(factors.mH, _substitute(factors.mH, b, False), True, True))
    return _substitute(factors, _substitute(factors, permuted(b), False, True), True)


@decomposes(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    # If each matrix has its own right-hand side, the two are joined and eliminated together.
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    b, order = b.unsqueeze(-1) if is_vector else b, _order(a)
    if left and a.dim() >= b.dim() and all(static(each) == 1 for each in b.shape[:-2]):
        b = b.expand(*a.shape[:-2], *b.shape[-2:])
    if left and a.shape[:-2] == b.shape[:-2]:
        joined, pivots = _eliminate(torch.cat([a, b], -1), order)
        factors = joined.narrow(-1, 0, order)
        x = _substitute(factors, joined.narrow(-1, order, b.shape[-1]), is_upper=True)
    else:
        factors, pivots = _eliminate(a, order)
        x = solve_factored(factors, pivots, b, left=left)
    info = _checked(_diagonal(factors) == 0, "linalg.solve", check_errors)
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


@decomposes(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    x, *_, info = solve(a, _identity(a), check_errors=check_errors)
    return x, info


def _identity(like: Tensor) -> Tensor:
    rows, columns = _row_and_column_indices(like)
    return (rows == columns).to(like.dtype).expand(like.shape)


@decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return _substitute(a, b, upper, unitriangular)
    return _substitute(a.mT, b.mT, not upper, unitriangular).mT


@decomposes(aten.linalg_cholesky_ex.default)
def cholesky(
    a: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    # Like LAPACK, this reads only the triangle that `upper` selects.
    matrix, (rows, columns) = a.mH if upper else a, _row_and_column_indices(a)
    for step in range(_order(a)):
        root = _row(_column(matrix, step), step).real.sqrt()
        column = torch.where(rows == step, root, _column(matrix, step) / root)
        rest = torch.where(columns > step, matrix - column * column.mH, matrix)
        matrix = torch.where(columns == step, column, rest)
    info = _checked(~(_diagonal(matrix).real > 0), "linalg.cholesky", check_errors)
    return matrix.tril().mH if upper else matrix.tril(), info


@decomposes(aten.cholesky_solve.default)
def solve_by_cholesky(b: Tensor, triangle: Tensor, upper: bool = False) -> Tensor:
    lower = triangle.mH if upper else triangle
    return _substitute(lower.mH, _substitute(lower, b, is_upper=False), is_upper=True)


@decomposes(aten.cholesky_inverse.default)
def invert_by_cholesky(triangle: Tensor, upper: bool = False) -> Tensor:
    _checked(_diagonal(triangle) == 0, "inverse", is_checked=True)
    return solve_by_cholesky(_identity(triangle), triangle, upper)


@decomposes(aten.triangular_solve.default)
def solve_with_copy(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _substitute(a.mT if transpose else a, b, upper != transpose, unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@decomposes(aten.cholesky.default)
def checked_cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return cholesky(a, upper=upper, check_errors=True)[0]


@decomposes(aten.linalg_matrix_exp.default)
def exponential(a: Tensor) -> Tensor:
    """Computes the matrix exponential by scaling and squaring in f64, for any size of matrix."""
    if static(a.numel()) == 0:
        return a
    wide = doubled(a)
    norms = wide.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    small, unit, most = wide * (-halvings).exp2(), _identity(wide), halvings.max().long().item()

    def add_term(state: Carried) -> Carried:
        return state[0] - 1, unit + small @ state[1] / state[0]

    def square(state: Carried) -> Carried:
        return state[0] + 1, torch.where(halvings > state[0], state[1] @ state[1], state[1])

    series = control.repeat_while(lambda state: state[0] > 0, add_term, [_TERMS, unit])[1]
    return control.repeat_while(lambda state: state[0] < most, square, [0, series])[1].to(a.dtype)


@decomposes(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    # PyTorch's decomposition gathers at computed indices, each of which would need a check.
    (x, y, z), (u, v, w) = (widened(each).unbind(dim) for each in torch.broadcast_tensors(a, b))
    return torch.stack([y * w - z * v, z * u - x * w, x * v - y * u], dim).to(a.dtype)
