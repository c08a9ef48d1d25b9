"""Runs the kernels of any vector unit here. Instructions that this CPU lacks become plain IR."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from unittest import mock

from tilewright.codegen.common import vectors
from tilewright.core.resolve_targets import resolve_target
from tilewright.mlir import arith, ir, vector
from tilewright.mlir.scalars import integer
from tilewright.stages.devices import assign_devices
from tilewright.targets import microkernels as names


@contextmanager
def emulated(unit):
    """Inside, kernels are written for another vector unit, and LLVM fits them to this machine."""
    host = resolve_target("host")
    own = host.target.cpu.vectors
    cpu = replace(host.target.cpu, vectors=unit or own)
    resolved = replace(host, target=replace(host.target, cpu=cpu))
    emit = partial(_intrinsic, vectors.intrinsic, own.instructions)
    with (
        mock.patch.object(assign_devices, "resolve_target", lambda _: resolved),
        mock.patch.object(vectors, "intrinsic", emit),
    ):
        yield


def _intrinsic(native, available, name, *operands, **settings):
    if name in available or name not in _MODELS:
        return native(name, *operands, **settings)
    return _MODELS[name](*operands)


def _sums_of_products(a, b, count, extend_a=arith.extsi):
    """In i32, of each `count` neighbours."""
    wide = vectors.like(a, integer(32))
    products = arith.muli(extend_a(wide, a), arith.extsi(wide, b))
    picks = (range(first, wide.shape[0], count) for first in range(count))
    return reduce(arith.addi, (vector.shuffle(products, products, each) for each in picks))


def _dot_bytes(extend_a, acc, a, b):
    return arith.addi(acc, _sums_of_products(a, b, 4, extend_a))


def _saturating_pairs(a, b):
    sums = _sums_of_products(a, b, 2, arith.extui)
    low, high = (vectors.constant(each, sums) for each in (-(2**15), 2**15 - 1))
    return arith.trunci(vectors.like(sums, integer(16)), arith.minsi(arith.maxsi(sums, low), high))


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
    names.FMLAL: partial(_widening_fma, 0),
    f"{names.FMLAL}2": partial(_widening_fma, 4),
}
