"""Every microkernel, against float64 or, where weights are quantized, against its reference body.

With a dynamic M, one kernel has the tiles of all heights. A constant weight fixes N, so a program
has a weight for each width at the edge. The code for the edges is shared among the microkernels,
so without `--exhaustive` only those in `AT_EVERY_SIZE` get them all. The others get static row
counts, with a whole tile and an edge along each side, which compile in a fraction of the time.
"""

import itertools
from contextlib import contextmanager
from functools import partial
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
# By lanes, emitter and form: one for each kind of loop over K, and for each width of a tile.
AT_EVERY_SIZE = {
    (16, "fma", "f32"),
    (8, "fma", "f32"),
    (8, "pairs", "int4"),
    (16, "amx", "bf16"),
    (4, "two_by_two", "bf16"),
    (8, "quads", "bytes"),
}
# A single row, and a count for each of the two variants of many rows.
STATIC_ROWS = (1, 19, 139)
# These only widen or unpack weights as another case does, for an instruction that a third case has.
REPEATS = {
    *("AVX-512-fma-bf16-weights", "AVX-512-fma-fp8-weights", "AVX-512-vpdpbusd.512-int8"),
    *("AVX2-fma-f16-weights", "AVX2-vpdpbusd.256-int4"),
    *("NEON-fma-f16-weights", "NEON-fma-fp8-weights", "NEON-shifts-int8", "NEON-sdot-int4"),
}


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
            marks = [] if f"{label}-{name}" == "NEON-sdot-int8" else [pytest.mark.slow]
            marks += [pytest.mark.exhaustive] * (f"{label}-{name}" in REPEATS)
            case = pytest.param(unit, name, microkernel, id=f"{label}-{name}", marks=marks)
            cases.setdefault((unit.lanes, microkernel, name), case)
    return list(cases.values())


CASES = enumerate_cases()
FLOAT_CASES = [x for x in CASES if x.values[1] in ("f32", "f16", "bf16")]


# Weights whose neighbours sum to 128 at most in fours, in pairs, or not at all.
BYTE_CASES = {
    (unit.lanes, unit.for_bytes(terms)): (unit, terms)
    for unit, terms in itertools.product(UNITS[::-1], (4, 2, 0))
}


def test_the_cases_reach_every_microkernel():
    reached = {case.values[2] for case in CASES if case.id not in REPEATS}
    reached |= {row for _, row in BYTE_CASES} | {FMA_OF_DOUBLES}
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
    """They may differ only by the roundings of a sum in f32."""
    torch.testing.assert_close(result.double(), reference.double(), rtol=0, atol=TOLERANCE)


def exact_product(a, b):
    return a.double() @ b.double().T


@pytest.fixture
def at_every_size(pytestconfig):
    def is_chosen(unit, microkernel, name):
        is_listed = (unit.lanes, microkernel.emitter, name) in AT_EVERY_SIZE
        return is_listed or pytestconfig.getoption("exhaustive")

    return is_chosen


def products(multiply, whole, dtype, lanes, is_every_size, counts=STATIC_ROWS, **options):
    """Compiles products with the first rows of `whole`. Returns the program and its row counts."""
    edges = [count * lanes - (at + 1) % 3 for at, count in enumerate(VECTORS)]
    if is_every_size:
        calls, shapes = [[rows] * len(edges) for rows in ROWS], [{0: DYNAMIC}] * len(edges)
    else:
        calls, shapes, edges = [counts], None, edges[:1] * len(counts)
    weights = [whole[:columns].clone() for columns in edges]

    def layers(*rows):
        return [multiply(x, weight) for x, weight in zip(rows, weights, strict=True)]

    examples = [torch.ones(rows, whole.shape[1], dtype=dtype) for rows in calls[-1]]
    return tw.compile(layers, examples, None, shapes, threads=1, **options), calls


def in_f32(x, weight):
    return x.float() @ weight.float().T


@pytest.mark.parametrize(("unit", "name", "microkernel"), CASES)
def test_packed_weights(at_every_size, made_once, unit, name, microkernel):
    form, is_every_size = FORMS[name], at_every_size(unit, microkernel, name)
    whole = torch.randn(VECTORS[-1] * 16, DEPTH).to(form.rhs)
    counts = STATIC_ROWS[:2] if name.startswith("int") else STATIC_ROWS

    def build_reference(folder):
        example, options = torch.ones(3, DEPTH), {"weights": form.weights}
        with reference_bodies():
            made = tw.compile(
                lambda x: in_f32(x, whole), [example], None, [{0: DYNAMIC}], **options
            )
        made.save(folder / "a.vmfb")

    reference = partial(exact_product, b=whole)
    with watched(unit, form.types[0]) as (used, widths):
        program, calls = products(
            in_f32, whole, form.lhs, unit.lanes, is_every_size, counts, weights=form.weights
        )
        if form.weights:  # a unit decides only how the rows are rounded
            folder = made_once(f"reference-{name}-{microkernel.may_saturate}", build_reference)
            reference = tw.load(folder / "a.vmfb", threads=1)
            assert set(generators(reference)) == {"iree"}
    assert microkernel in used
    assert widths == set(range(1, max(widths) + 1)) or not is_every_size
    for call in calls:
        args = [fenced(torch.randn(rows, DEPTH).to(form.lhs)) for rows in call]
        for x, result in zip(args, program(*args), strict=True):
            assert_like_reference(result, reference(x)[:, : result.shape[1]])


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "name", "microkernel"), FLOAT_CASES)
def test_operands_in_every_layout(pytestconfig, unit, name, microkernel):
    """Each lies along K or across it, and the left one may also be packed at compile time."""
    form = FORMS[name]
    constant = torch.randn(13, DEPTH).to(form.lhs)
    # Operands that are not constant are paired up only if M is static, and more than a tile.
    is_dynamic = microkernel.steps == 1 and (
        unit.lanes == 8 or pytestconfig.getoption("exhaustive")
    )
    counts, m = (ROWS, DYNAMIC) if is_dynamic else ([13], None)

    def contractions(a, a_across, b, b_across, few):
        lefts, rights = (a.float(), a_across.float().T), (b.float().T, b_across.float())
        pairs = [x @ y for x in lefts for y in rights]
        return pairs, constant.float() @ rights[1], few.float() @ rights[0]

    def operands(rows, columns):
        a, b, few = (torch.randn(each, DEPTH).to(form.lhs) for each in (rows, columns, 3))
        return [fenced(x) for x in (a, a.T.contiguous(), b, b.T.contiguous(), few)]

    shapes = [{0: m}, {1: m}, {0: DYNAMIC}, {1: DYNAMIC}, None]
    with watched(unit, form.types[0]) as (used, _):
        program = tw.compile(contractions, operands(13, 5), None, shapes, threads=1)
    assert microkernel in used
    edges = [vectors * unit.lanes + more for vectors in range(9) for more in (0, 1)]
    for rows, columns in itertools.product(counts, edges):
        a, _, b, _, few = given = operands(rows, columns)
        results, of_constant, of_few = program(*given)
        assert_like_reference(torch.stack(results), exact_product(a, b).expand(4, -1, -1))
        assert_like_reference(of_constant, exact_product(constant, b))
        assert_like_reference(of_few, exact_product(few, b))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "terms"),
    BYTE_CASES.values(),
    ids=[f"{lanes}-{x.emitter}-{x.intrinsic}-{x.narrow_terms}" for lanes, x in BYTE_CASES],
)
def test_bytes_give_the_exact_integers(at_every_size, unit, terms):
    """The first row and the first two features are as large as bytes can make a sum."""
    limit, depth = {4: 32, 2: 64, 0: 127}[terms], DEPTH + 6
    whole = torch.randint(-limit, limit + 1, (VECTORS[-1] * unit.lanes, depth), dtype=torch.int8)
    whole[0], whole[1], whole[:, 0] = limit, -limit, 1
    is_every_size = at_every_size(unit, unit.for_bytes(terms), "bytes")

    def multiply(x, weight):
        return dequantized(x) @ dequantized(weight).T

    with watched(unit, "i8") as (used, _):
        program, calls = products(multiply, whole, torch.uint8, unit.lanes, is_every_size, (1, 139))
    assert unit.for_bytes(terms) in used
    for call in calls:
        args = [fenced(torch.randint(256, (rows, depth), dtype=torch.uint8)) for rows in call]
        for x in args:
            x[:1] = 255
        for x, result in zip(args, program(*args), strict=True):
            assert torch.equal(result, (x.int() @ whole.int().T).float()[:, : result.shape[1]])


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
