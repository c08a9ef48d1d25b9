"""Runs the kernels of any vector unit here. Instructions that this CPU lacks become plain IR."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from unittest import mock

from tilewright.codegen.common import narrowing, vectors
from tilewright.codegen.common.bindings import allocate_scratch
from tilewright.codegen.common.matrix import Matrix, Run
from tilewright.codegen.cpu import amx
from tilewright.mlir import arith, emit, ir, math, ops, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.stages.devices import assign_devices
from tilewright.stages.kernels import generate_kernels
from tilewright.targets import microkernels as names
from tilewright.toolchain.resolve_targets import resolve_target


@contextmanager
def emulated(unit, everything=False):
    """Inside, kernels are written for another vector unit, and LLVM fits them to this machine.

    With `everything`, even the instructions that this machine has are emulated.
    """
    host = resolve_target("host")
    own = host.target.cpu.vectors
    cpu = replace(host.target.cpu, vectors=unit or own)
    resolved = replace(host, target=replace(host.target, cpu=cpu))
    available = () if everything else own.instructions
    with ExitStack() as stack:
        patch = lambda *what: stack.enter_context(mock.patch.object(*what))  # noqa: E731
        patch(assign_devices, "resolve_target", lambda _: resolved)
        patch(vectors, "intrinsic", partial(_intrinsic, vectors.intrinsic, available))
        if names.TDPBUSD not in available:
            patch(generate_kernels, "record_kernel_features", lambda _: None)
            registers = _TileRegisters()
            for name in ("prepare", "zero", "load", "store", "multiply"):
                patch(amx, name, getattr(registers, name))
        yield


def _intrinsic(native, available, name, *operands, **settings):
    if _COMES_WITH.get(name, name) in available or name not in _MODELS:
        return native(name, *operands, **settings)
    return _MODELS[name](*operands)


class _TileRegisters:
    """AMX, as Intel's manual describes it. The registers are rows of a matrix in the scratch."""

    SIDE = names.TILE_ROWS
    LINE = Run(Index(0), SIDE)

    def prepare(self, _line):
        owner = ir.InsertionPoint.current.block.owner.operation
        while owner.name != "func.func":
            owner = owner.parent
        with ir.InsertionPoint.at_block_begin(ops.body(owner)):
            self._rows = Matrix.dense(*allocate_scratch(8 * self.SIDE**2), 8 * self.SIDE, self.SIDE)

    def zero(self, register):
        for row in emit.loop(0, self.SIDE):
            self._put(self._row(register, row), vectors.zeros(self.SIDE, integer(32)))

    def load(self, register, corner, _is_streamed=False):
        for row in emit.loop(0, self.SIDE):
            self._put(self._row(register, row), corner.row(row).load(self.LINE))

    def store(self, register, corner):
        for row in emit.loop(0, self.SIDE):
            self._put(corner.row(row), self._row(register, row).load(self.LINE))

    def multiply(self, intrinsic, acc, lhs, rhs):
        is_bytes = intrinsic == names.TDPBUSD
        add = partial(_dot_bytes, arith.extui) if is_bytes else _dot_bf16
        operand, total = (integer(8), integer(32)) if is_bytes else [ir.F32Type.get()] * 2
        for m in emit.loop(0, self.SIDE):
            for k in emit.loop(0, self.SIDE):
                a = vectors.splat(self._row(lhs, m).scalar(k), self.SIDE)
                a, b = (vectors.recast(x, operand) for x in (a, self._row(rhs, k).load(self.LINE)))
                so_far = vectors.recast(self._row(acc, m).load(self.LINE), total)
                self._put(self._row(acc, m), add(so_far, a, b))

    def _row(self, register, row):
        return self._rows.row(row + register * self.SIDE)

    def _put(self, row, values):
        row.store(self.LINE, vectors.recast(values, ir.F32Type.get()))


def _sums_of_products(a, b, count, extend_a=arith.extsi):
    """In i32, of each `count` neighbours."""
    wide = vectors.like(a, integer(32))
    products = arith.muli(extend_a(wide, a), arith.extsi(wide, b))
    picks = (range(first, wide.shape[0], count) for first in range(count))
    return reduce(arith.addi, (vector.shuffle(products, products, each) for each in picks))


def _dot_bytes(extend_a, acc, a, b):
    return arith.addi(acc, _sums_of_products(a, b, 4, extend_a))


def _saturating_pairs(a, b):
    return _saturated(_sums_of_products(a, b, 2, arith.extui), -(2**15), 2**15 - 1)


def _saturated(wide, low, high):
    clamped = arith.minsi(
        arith.maxsi(wide, vectors.constant(low, wide)), vectors.constant(high, wide)
    )
    return arith.trunci(vectors.like(wide, integer(wide.type.element_type.width // 2)), clamped)


def _pack(low, high, a, b):
    """Each 128 bits of the result have those of `a`, and then those of `b`."""
    count, part = a.type.shape[0], 128 // a.type.element_type.width
    starts = (first + at for at in range(0, count, part) for first in (0, count))
    return _saturated(vector.shuffle(a, b, [x + i for x in starts for i in range(part)]), low, high)


def _to_i32(x, *_masking):
    """A NaN, or a number out of range, gives the lowest integer."""
    fits = arith.cmpf(arith.CmpFPredicate.OLT, math.absf(x), vectors.constant(2.0**31, x))
    kept = arith.select(fits, math.roundeven(x), vectors.constant(-(2.0**31), x))
    return arith.fptosi(vectors.like(x, integer(32)), kept)


def _two_to_bf16(high, low):
    """The instruction takes a subnormal number for zero."""
    both = vector.shuffle(low, high, range(2 * low.type.shape[0]))
    is_tiny = arith.cmpf(
        arith.CmpFPredicate.OLT, math.absf(both), vectors.constant(2.0**-126, both)
    )
    zeros = arith.mulf(both, vectors.constant(0, both))
    return vectors.round_to_bf16(arith.select(is_tiny, zeros, both))


def _two_by_two(dot, acc, a, b):
    """Each operand has two rows of two words. The accumulator has their four dot products."""
    lefts, rights = (vectors.recast(each, integer(32)) for each in (a, b))
    for word in range(2):
        picks = (lefts, [0, 0, 2, 2]), (rights, [0, 2, 0, 2])
        words = (vector.shuffle(x, x, [at + word for at in order]) for x, order in picks)
        acc = dot(acc, *(vectors.recast(each, a.type.element_type) for each in words))
    return acc


def _dot_bf16(acc, *pairs):
    words = [vectors.recast(each, integer(32)) for each in pairs]
    for half in (
        lambda x: arith.shli(x, vectors.constant(16, x)),
        lambda x: arith.andi(x, vectors.constant(0xFFFF0000, x)),
    ):
        acc = vector.fma(*(arith.bitcast(acc.type, half(each)) for each in words), acc)
    return acc


def _widening_fma(first, acc, *operands):
    halves = (vector.shuffle(x, x, range(first, first + 4)) for x in operands)
    return vector.fma(*(arith.extf(vectors.like(x, ir.F32Type.get()), x) for x in halves), acc)


_MODELS = {
    **dict.fromkeys(names.VPDPBUSD.values(), partial(_dot_bytes, arith.extui)),
    **dict.fromkeys(names.VPMADDUBSW.values(), _saturating_pairs),
    **dict.fromkeys(names.VPMADDWD.values(), partial(_sums_of_products, count=2)),
    names.SDOT: partial(_dot_bytes, arith.extsi),
    names.VDPBF16PS: _dot_bf16,
    names.BFDOT: _dot_bf16,
    names.SMMLA: partial(_two_by_two, partial(_dot_bytes, arith.extsi)),
    names.BFMMLA: partial(_two_by_two, _dot_bf16),
    **dict.fromkeys(narrowing.PACKSSDW.values(), partial(_pack, -(2**15), 2**15 - 1)),
    **dict.fromkeys(narrowing.PACKUSWB.values(), partial(_pack, 0, 255)),
    **dict.fromkeys(narrowing.CVTPS2DQ.values(), _to_i32),
    narrowing.CVTNE2PS2BF16: _two_to_bf16,
    names.FMLAL: partial(_widening_fma, 0),
    f"{names.FMLAL}2": partial(_widening_fma, 4),
}
_COMES_WITH = {narrowing.CVTNE2PS2BF16: names.VDPBF16PS} | {
    name: names.VPMADDWD[bits]
    for each in (narrowing.PACKSSDW, narrowing.PACKUSWB, narrowing.CVTPS2DQ)
    for bits, name in each.items()
}
