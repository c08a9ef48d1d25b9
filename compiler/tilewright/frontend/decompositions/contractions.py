"""Decomposes every PyTorch product into one primitive, `contract`.

PyTorch's own decompositions reach `bmm` through broadcasts, copies and dynamic reshapes that hide
the operands' layouts. Here each product keeps its operands as they are, and its sums stay in f32
until the bias is added.
"""

import string
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontend.decompositions.registry import OURS, aten, computing_type, is_integral
from tilewright.frontend.recording import primitives

Labels = list[Hashable]
Term = tuple[Tensor, Labels]
"""A tensor with a label for each axis."""


def _product(lhs: Term, rhs: Term, output: Labels) -> Tensor:
    """Computes a two-operand einsum with broadcasting, and leaves the sums in the compute type."""
    if lhs[0].dtype != rhs[0].dtype:
        raise TypeError(f"a matmul needs equal dtypes, got {lhs[0].dtype} and {rhs[0].dtype}")
    dtype = computing_type(lhs[0].dtype)
    lhs, rhs = _drop_stretched(lhs, rhs), _drop_stretched(rhs, lhs)
    lhs, rhs = _sum_unless(lhs, [*rhs[1], *output]), _sum_unless(rhs, [*lhs[1], *output])
    if set(lhs[1]) <= set(output):
        return _arrange(lhs, output).to(dtype) * _arrange(rhs, output).to(dtype)
    letters = dict(zip(dict.fromkeys([*lhs[1], *rhs[1]]), string.ascii_letters, strict=False))
    a, b, c = ("".join(letters[label] for label in each) for each in (lhs[1], rhs[1], output))
    if lhs[0].dtype != rhs[0].dtype or lhs[0].itemsize == 1:
        lhs, rhs = (lhs[0].to(dtype), lhs[1]), (rhs[0].to(dtype), rhs[1])
    return primitives.contract(lhs[0], rhs[0], f"{a},{b}->{c}", dtype)


def _drop_stretched(term: Term, other: Term) -> Term:
    """Removes the axes of size 1 that broadcast against the other operand."""
    values, labels = term[0], list(term[1])
    for axis, label in reversed(list(enumerate(term[1]))):
        if label in other[1] and _is_unit(term, label) and not _is_unit(other, label):
            values = values.squeeze(axis)
            del labels[axis]
    return values, labels


def _is_unit(term: Term, label: Hashable) -> bool:
    return statically_known_true(term[0].shape[term[1].index(label)] == 1)


def _sum_unless(term: Term, wanted: Labels) -> Term:
    """Sums over the axes whose labels are not in `wanted`."""
    values, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in wanted]:
        values = values.sum(axes, dtype=computing_type(values.dtype))
    return values, [label for label in labels if label in wanted]


def _arrange(term: Term, output: Labels) -> Tensor:
    """Orders the axes as in `output`, with size 1 for each label that the term lacks."""
    values, labels = term
    values = values.permute([labels.index(label) for label in output if label in labels])
    for axis, label in enumerate(output):
        if label not in labels:
            values = values.unsqueeze(axis)
    return values


def _take_diagonals(values: Tensor, labels: Labels) -> Term:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            rest = [each for axis, each in enumerate(labels) if axis not in (first, second)]
            return _take_diagonals(values.diagonal(0, first, second), [*rest, label])
    return values, labels


def _trailing(count: int) -> Labels:
    """Returns labels for `count` broadcast axes, which line up from the right."""
    return list(range(count, 0, -1))


def _einsum(equation: str, operands: Sequence[Tensor], *, path: list[int] | None = None) -> Tensor:
    inputs, arrow, written = equation.replace(" ", "").partition("->")
    specs = inputs.split(",")

    def expand(spec: str, broadcast_axes: int) -> Labels:
        head, dots, tail = spec.partition("...")
        return [*head, *(_trailing(broadcast_axes) if dots else []), *tail]

    hidden = [
        each.dim() - len(s.replace("...", "")) for s, each in zip(specs, operands, strict=True)
    ]
    terms = list(map(_take_diagonals, operands, map(expand, specs, hidden)))
    if not arrow:
        written = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    output, dtype = expand(written, max(hidden)), operands[0].dtype
    # As in PyTorch, the order is opt_einsum's path if there is one, and else left to right.
    steps = iter(path or [])
    while len(terms) > 1:
        first, second = sorted((next(steps), next(steps))) if path else (0, 1)
        rhs, lhs = terms.pop(second), terms.pop(first)
        needed = [*output, *(label for _, labels in terms for label in labels)]
        kept = [each for each in dict.fromkeys([*lhs[1], *rhs[1]]) if each in needed]
        kept = kept if terms else output
        terms.insert(len(terms) if path else 0, (_product(lhs, rhs, kept).to(dtype), kept))
    return _arrange(_sum_unless(terms[0], output), output).to(dtype)


def _matmul_sums(a: Tensor, b: Tensor, b_labels: str = "kn") -> Tensor:
    def labelled(values: Tensor, matrix: str) -> Term:
        return values, [*_trailing(values.dim() - 2), *(matrix if values.dim() > 1 else "k")]

    lhs, rhs = labelled(a, "mk"), labelled(b, b_labels)
    free = [label for label in "mn" if label in [*lhs[1], *rhs[1]]]
    return _product(lhs, rhs, [*_trailing(max(a.dim(), b.dim()) - 2), *free])


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return _matmul_sums(a, b).to(a.dtype)


def _add_scaled(sums: Tensor, bias: Tensor, beta: Any, alpha: Any) -> Tensor:
    if is_integral(sums.dtype):
        alpha, beta = int(alpha), int(beta)
    if alpha != 1:
        sums = sums * alpha
    if beta != 0:  # with a beta of zero, PyTorch ignores even a NaN in the bias
        addend = bias.to(sums.dtype)
        sums = sums + (addend if beta == 1 else addend * beta)
    return sums


def _linear(a: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = _matmul_sums(a, weight, "nk")
    return (sums if bias is None else _add_scaled(sums, bias, 1, 1)).to(a.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _add_scaled(_matmul_sums(a, b), bias, beta, alpha).to(a.dtype)


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    sums = _product((a, list("bmk")), (b, list("bkn")), list("mn"))
    return _add_scaled(sums, bias, beta, alpha).to(a.dtype)


def _tensordot(a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]) -> Tensor:
    def labelled(values: Tensor, side: str, axes: list[int]) -> Term:
        summed: dict[int, Hashable] = {axis % values.dim(): pair for pair, axis in enumerate(axes)}
        return values, [summed.get(axis, (side, axis)) for axis in range(values.dim())]

    lhs, rhs = labelled(a, "a", a_axes), labelled(b, "b", b_axes)
    output: Labels = [label for label in [*lhs[1], *rhs[1]] if isinstance(label, tuple)]
    return _product(lhs, rhs, output).to(a.dtype)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Multiplies float8 matrices, which have one scale each or one for each row or column."""
    sums = _matmul(a.float(), b.float()) * scale_a * scale_b
    sums = sums if bias is None else sums + bias
    is_scaled = scale_result is not None and (out_dtype or a.dtype).itemsize == 1
    return (sums / scale_result if is_scaled else sums).to(out_dtype or a.dtype)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return _tensordot(a, b, [-1], [-1]) if a.dim() and b.dim() else a * b


OURS.update(
    {
        aten._scaled_mm.default: _scaled_mm,
        aten.addbmm.default: _addbmm,
        aten.addmm.default: _addmm,
        aten.addmv.default: _addmm,
        aten.baddbmm.default: _addmm,
        aten.bmm.default: _matmul,
        aten.dot.default: _matmul,
        aten.einsum.default: _einsum,
        aten.inner.default: _inner,
        aten.linalg_matmul.default: _matmul,
        aten.linear.default: _linear,
        aten.matmul.default: _matmul,
        aten.mm.default: _matmul,
        aten.mv.default: _matmul,
        aten.tensordot.default: _tensordot,
        aten.vdot.default: lambda a, b: _matmul(a.conj(), b),
    }
)
