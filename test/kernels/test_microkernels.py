"""Every microkernel, at every height and width of its tile, against its reference body.

With a dynamic M, one kernel has the tiles of all heights. A constant weight fixes N, so a program
has a weight for each width at the edge. The code for the edges is shared, so without `--exhaustive`
only the forms in `AT_EVERY_WIDTH` get them all, and the others a whole tile and one edge.
"""

import itertools
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import tilewright as tw
from emulation import emulated
from quantized_models import dequantized
from support import DYNAMIC, fenced, generators, reference_bodies
from tilewright.codegen.cpu import double_words
from tilewright.codegen.cpu.matrix_tiles import MatrixTile
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.tiles import Tile
from tilewright.schedule import cpu_heuristics
from tilewright.targets import CPUS
from tilewright.targets.microkernels import FMA_OF_DOUBLES, MICROKERNELS
from tilewright.targets.table import NEON_BF16

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Up to two tiles and a row, and then the same past the last variant's lower bound.
ROWS = [*range(19), *range(133, 152)]
# Two groups of quantized weights and part of a third, and no multiple of the unrolling.
DEPTH = 70
# The products sum to about DEPTH in magnitude, and f32 rounds a few partial sums of that size.
TOLERANCE = 4 * DEPTH * 2**-23
# N in vectors. These leave every rest for a tile that is 2, 3 or 4 vectors wide.
VECTORS = (13, 14, 15)
AT_EVERY_WIDTH = ((16, "f32"), (8, "f32"), (4, "f32"), (8, "int4"), (16, "bf16"))


class Form(NamedTuple):
    """How to get a microkernel for these types: the operands' dtypes, and `weights=`."""

    types: tuple[str, str]
    lhs: torch.dtype
    rhs: torch.dtype
    weights: str | None = None


FORMS = {
    "f32": Form(("f32", "f32"), F32, F32),
    "f16-weights": Form(("f32", "f32"), F32, F16),
    "bf16-weights": Form(("f32", "f32"), F32, BF16),
    "fp8-weights": Form(("f32", "f32"), F32, F32, "fp8"),
    "f16": Form(("f16", "f16"), F16, F16),
    "bf16": Form(("bf16", "bf16"), BF16, BF16),
    "int8": Form(("i8", "i8"), F32, F32, "int8"),
    "int4": Form(("i8", "i4"), F32, BF16, "int4"),
    "int8-by-int16": Form(("i16", "i8"), F32, F32, "int8"),
}
UNITS = sorted(
    {NEON_BF16, *(cpu.vectors for cpu in CPUS.values())},
    key=lambda x: (x.name, len(x.instructions)),
)


def enumerate_cases():
    """Each microkernel and form, on the first unit of each width that chooses it."""
    cases = {}
    for unit, (name, form) in itertools.product(UNITS, FORMS.items()):
        microkernel = unit.microkernel(*form.types)
        if microkernel := unit.for_pairs() if microkernel and name == "bf16" else microkernel:
            label = (
                f"{unit.name}-{(microkernel.intrinsic or microkernel.emitter).split('.', 3)[-1]}"
            )
            is_quick = (unit.lanes, name) == (8, "int4")
            marks = [] if is_quick else [pytest.mark.slow]
            case = pytest.param(unit, form, microkernel, id=f"{label}-{name}", marks=marks)
            cases.setdefault((unit.lanes, microkernel, name), case)
    return list(cases.values())


CASES = enumerate_cases()
FLOAT_CASES = [x for x in CASES if x.values[1].lhs == x.values[1].rhs and not x.values[1].weights]


# Weights whose neighbours sum to 128 at most in fours, in pairs, or not at all.
BYTE_CASES = {
    (unit.lanes, unit.for_bytes(terms)): (unit, terms)
    for unit, terms in itertools.product(UNITS[::-1], (4, 2, 0))
}


def test_the_cases_reach_every_microkernel():
    reached = {case.values[2] for case in CASES} | {row for _, row in BYTE_CASES}
    reached |= {FMA_OF_DOUBLES}
    assert reached == set(MICROKERNELS)


@contextmanager
def watched(unit, row_type):
    """Gives the microkernels that are emitted, and the widths of the tiles of many rows."""
    used, widths, add, specialize = set(), set(), Multiplier.add, Tile.specialize
    run, add_product = MatrixTile.run, double_words.add_product

    def spy_add(self, *operands):
        used.add(self.microkernel)
        return add(self, *operands)

    def spy_run(self, heights, own_widths):
        used.add(self.tile.in_words)
        widths.update(own_widths)
        run(self, heights, own_widths)

    def spy_add_product(row, *operands):
        used.add(row)
        return add_product(row, *operands)

    def spy_specialize(self, heights, own_widths, emit_size):
        widths.update(own_widths if heights[-1] > 1 else [])
        specialize(self, heights, own_widths, emit_size)

    with (
        emulated(unit),
        mock.patch.object(cpu_heuristics, "integer_rows", lambda *_: row_type),
        mock.patch.object(Multiplier, "add", spy_add),
        mock.patch.object(Tile, "specialize", spy_specialize),
        mock.patch.object(MatrixTile, "run", spy_run),
        mock.patch.object(double_words, "add_product", spy_add_product),
    ):
        yield used, widths


def assert_like_reference(result, reference):
    """They may differ only in the order of a sum in f32."""
    torch.testing.assert_close(result, reference, rtol=0, atol=TOLERANCE)


def with_edges(whole, lanes, is_every_width):
    counts = VECTORS if is_every_width else VECTORS[:1]
    return [whole[: count * lanes - (at + 1) % 3].clone() for at, count in enumerate(counts)]


@pytest.mark.parametrize(("unit", "form", "microkernel"), CASES)
def test_packed_weights(pytestconfig, unit, form, microkernel):
    is_chosen = any((lanes, FORMS[name]) == (unit.lanes, form) for lanes, name in AT_EVERY_WIDTH)
    is_every_width = is_chosen or pytestconfig.getoption("exhaustive")
    whole = torch.randn(VECTORS[-1] * unit.lanes, DEPTH).to(form.rhs)
    weights = with_edges(whole, unit.lanes, is_every_width)

    def build(weights):
        def layers(*rows):
            return [x.float() @ weight.float().T for x, weight in zip(rows, weights, strict=True)]

        examples = [torch.ones(3, DEPTH, dtype=form.lhs) for _ in weights]
        shapes = [{0: DYNAMIC}] * len(weights)
        return tw.compile(layers, examples, None, shapes, weights=form.weights, threads=1)

    with watched(unit, form.types[0]) as (used, widths):
        program = build(weights)
        with reference_bodies():
            reference = build([whole])
    assert microkernel in used
    assert widths == set(range(1, max(widths) + 1)) or not is_every_width
    assert set(generators(reference)) == {"iree"}
    for rows in ROWS:
        x = fenced(torch.randn(rows, DEPTH).to(form.lhs))
        (expected,) = reference(x)
        for result in program(*[x] * len(weights)):
            assert_like_reference(result, expected[:, : result.shape[1]])


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "form", "microkernel"), FLOAT_CASES)
def test_operands_in_every_layout(unit, form, microkernel):
    """Each lies along K or across it, and the left one may also be packed at compile time."""
    constant = torch.randn(13, DEPTH).to(form.lhs)
    # Operands that are not constant are paired up only if M is static, and more than a tile.
    counts, m = (ROWS, DYNAMIC) if microkernel.steps == 1 else ([13], None)

    def contractions(a, a_across, b, b_across):
        lefts, rights = (a.float(), a_across.float().T), (b.float().T, b_across.float())
        return [x @ y for x in lefts for y in rights], constant.float() @ rights[1]

    def operands(rows, columns):
        a, b = (torch.randn(each, DEPTH).to(form.lhs) for each in (rows, columns))
        return [fenced(x) for x in (a, a.T.contiguous(), b, b.T.contiguous())]

    example, shapes = operands(13, 5), [{0: m}, {1: m}, {0: DYNAMIC}, {1: DYNAMIC}]
    with watched(unit, form.types[0]) as (used, _):
        program = tw.compile(contractions, example, None, shapes, threads=1)
        with reference_bodies():
            plain = lambda a, b: a.float() @ b.float().T  # noqa: E731
            reference = tw.compile(plain, example[::2], None, shapes[::2], threads=1)
    assert microkernel in used
    edges = [vectors * unit.lanes + more for vectors in range(9) for more in (0, 1)]
    for rows, columns in itertools.product(counts, edges):
        a, _, b, _ = given = operands(rows, columns)
        results, of_constant = program(*given)
        expected = reference(a, b)
        for result in results:
            assert_like_reference(result, expected)
        assert_like_reference(of_constant, reference(constant, b))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "terms"),
    BYTE_CASES.values(),
    ids=[f"{lanes}-{x.emitter}-{x.intrinsic}-{x.narrow_terms}" for lanes, x in BYTE_CASES],
)
def test_bytes_give_the_exact_integers(pytestconfig, unit, terms):
    """The first row and the first two features are as large as bytes can make a sum."""
    limit, depth = {4: 32, 2: 64, 0: 127}[terms], DEPTH + 6
    whole = torch.randint(-limit, limit + 1, (VECTORS[-1] * unit.lanes, depth), dtype=torch.int8)
    whole[0], whole[1], whole[:, 0] = limit, -limit, 1
    weights = with_edges(whole, unit.lanes, pytestconfig.getoption("exhaustive"))

    def layers(*rows):
        return [dequantized(x) @ dequantized(w).T for x, w in zip(rows, weights, strict=True)]

    examples = [torch.ones(3, depth, dtype=torch.uint8) for _ in weights]
    with watched(unit, "i8") as (used, _):
        program = tw.compile(layers, examples, None, [{0: DYNAMIC}] * len(weights), threads=1)
    assert unit.for_bytes(terms) in used
    for rows in ROWS:
        x = torch.randint(256, (rows, depth), dtype=torch.uint8)
        x[:1] = 255
        expected = (x.int() @ whole.int().T).float()
        for result in program(*[fenced(x)] * len(weights)):
            assert torch.equal(result, expected[:, : result.shape[1]])


@pytest.mark.slow
@pytest.mark.parametrize("unit", {x.lanes: x for x in UNITS}.values(), ids=lambda x: x.name)
def test_doubles(unit):
    weight = torch.randn(VECTORS[0] * unit.lanes // 2 - 1, DEPTH, dtype=torch.float64)
    example = torch.ones(3, DEPTH, dtype=torch.float64)
    with watched(unit, "f64") as (used, _):
        program = tw.compile(lambda x: x @ weight.T, (example,), None, [{0: DYNAMIC}], threads=1)
    assert FMA_OF_DOUBLES in used
    for rows in ROWS:
        x = fenced(torch.randn(rows, DEPTH, dtype=torch.float64))
        torch.testing.assert_close(program(x), x @ weight.T, rtol=0, atol=4 * DEPTH * 2**-52)
