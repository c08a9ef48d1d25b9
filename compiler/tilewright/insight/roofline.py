"""Measures the peak arithmetic rate and the peak bandwidth of this machine's devices.

Each probe is one dispatch of our own fusion kernel, so it needs no other compiler.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tilewright import pipeline
from tilewright.core.options import Options
from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend.import_mlir import import_mlir
from tilewright.mlir import arith, func, ir, ops, tensors
from tilewright.mlir import math as math_dialect
from tilewright.mlir.scalars import Scalar, integer
from tilewright.mlir.structured import Operand, generic
from tilewright.patterns.primitive import loop_index, position, read
from tilewright.targets import Target
from tilewright.toolchain.resolve_targets import resolve_target
from tilewright_runtime import Program, aligned_empty, trace
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.system.threads import usable_cpus
from tilewright_runtime.tracing.events import Command

# The multiply-adds in each dependency chain of the arithmetic probe. This is enough to make a
# chain's start and end negligible, and few enough for the loop to fit a micro-op cache.
_CHAIN_LENGTH = 96
_MOST_CHAINS, _SPARE_REGISTERS, _GPU_CHAINS = 24, 4, 8
# Several streams at once reach more of the bandwidth than one does.
_STREAMS = 8
_WORKING_SETS = [1 << bits for bits in range(18, 29, 2)]
_GPU_ROW_BYTES = 16 << 10
# A probe's size is raised until a run lasts this long, and then it is run this many times.
_PROBE_SECONDS, _RUNS = 0.01, 5
_BLOCK, _MOST_ELEMENTS = 1 << 10, 1 << 24


@dataclass(frozen=True)
class Roofline:
    flops: float
    """The peak floating-point operations per second in f32, counting a multiply-add as two."""
    bandwidths: list[tuple[int, float]]
    """Pairs of a working set's size in bytes, and the bytes per second at which it is reread."""

    def bandwidth(self, working_set: int) -> float:
        sizes, rates = zip(*self.bandwidths, strict=True)
        return float(np.interp(math.log(max(working_set, 1)), np.log(sizes), rates))


class Probes:
    """Measures the limits of one device, accumulating over all the runs of its probes.

    Interference can only slow arithmetic down, so its best run counts. For bandwidth the median
    counts, since a shared cache is sometimes freer than a real program would find it.
    """

    def __init__(self, target: str, threads: int | None) -> None:
        resolved = resolve_target(target).target
        self._workers, self._chains = None, _GPU_CHAINS
        if isinstance(resolved, Target):
            self._workers = min(threads or len(usable_cpus()), len(usable_cpus()))
            self._chains = min(_MOST_CHAINS, resolved.cpu.vectors.registers - _SPARE_REGISTERS)
        self._arithmetic = _compile([1], self._multiply_add, target, threads)
        self._stream = _compile([*[2] * _STREAMS, 1], _read_repeatedly, target, threads)
        self._flops, self._bandwidths = 0.0, defaultdict[int, list[float]](list)

    def measure(self, working_set: int) -> Roofline:
        """Runs the probes, with working sets up to `working_set` bytes, and returns the limits."""
        blocks = _rates(self._arithmetic, lambda n: [_ones(n * _BLOCK)], _MOST_ELEMENTS // _BLOCK)
        self._flops = max(self._flops, max(blocks) * _BLOCK * self._chains * _CHAIN_LENGTH * 2)
        for size in _WORKING_SETS:
            self._bandwidths[size] += self._read(size)
            if size >= working_set:
                break
        medians = [(size, statistics.median(rates)) for size, rates in self._bandwidths.items()]
        return Roofline(self._flops, medians)

    def _read(self, size: int) -> list[float]:
        """Measures the bandwidth over `size` bytes. Each worker rereads a row of its own."""
        rows = self._workers or size // _GPU_ROW_BYTES
        streams = [_ones(rows, size // rows // _STREAMS // 4) for _ in range(_STREAMS)]
        rounds = _rates(self._stream, lambda count: [*streams, _ones(count)], _MOST_ELEMENTS)
        return [each * sum(x.nbytes for x in streams) for each in rounds]

    def _multiply_add(self, x: ir.Value) -> ir.Value:
        def chains(element: ir.Value, _old: ir.Value) -> ir.Value:
            sums = [
                arith.addf(element, arith.constant(element.type, 1.0 + n))
                for n in range(self._chains)
            ]
            half = arith.constant(element.type, 0.5)
            for _ in range(_CHAIN_LENGTH):
                sums = [math_dialect.fma(element, half, each) for each in sums]
            return reduce(arith.addf, sums)

        blank = tensors.empty(tensors.shape(x), x.type.element_type)
        return generic([Operand(x, (0,))], Operand(blank, (0,)), chains)


def _read_repeatedly(*arguments: ir.Value) -> ir.Value:
    """Builds the bandwidth probe, which sums the rows of the streams once per round.

    The last argument holds a 1 for each round. The row index is multiplied by it, so that no
    schedule can hoist the loads out of the loop over rounds.
    """
    *streams, rounds = arguments
    zeros = tensors.zeros([tensors.size(streams[0], 0)], rounds.type.element_type)
    # The loops run over rows, rounds and columns. The second input only gives them their sizes.
    inputs = [Operand(rounds, (1,)), Operand(streams[0], (0, 2))]

    def add(one: ir.Value, _unused: ir.Value, total: ir.Value) -> ir.Value:
        row = (position(0) * Scalar(one).to(integer(64))).to_index().value
        terms = (read(each, [row, loop_index(2)]).value for each in streams)
        return arith.addf(total, reduce(arith.addf, terms))

    return generic(inputs, Operand(zeros, (0,)), add)


def _compile(
    ranks: Sequence[int], build: Callable[..., ir.Value], target: str, threads: int | None
) -> Program:
    options = Options(target)
    with pipeline.compilation(options), TemporaryDirectory(prefix="tilewright-") as folder:
        unit = Unit(ir.Module.create())
        *types, vector = (tensors.tensor_type([None] * x, ir.F32Type.get()) for x in [*ranks, 1])
        with ir.InsertionPoint(ops.body(unit.op)):
            function = func.FuncOp(ENTRY, (types, [vector]))
        with ir.InsertionPoint(function.add_entry_block()):
            func.ReturnOp([build(*function.arguments)])
        pipeline.build(import_mlir(unit), path := Path(folder, "probe.vmfb"), options)
        return Program(Artifact(path), threads)


def _ones(*shape: int) -> np.ndarray:
    array = aligned_empty(shape, np.float32)
    array.fill(1)
    return array


def _rates(probe: Program, arguments: Callable[[int], list[np.ndarray]], most: int) -> list[float]:
    """Times a probe at a count that makes it last, and returns each run's counts per second."""

    def seconds(arrays: list[np.ndarray]) -> float:
        with trace() as recorded:
            probe.call_flat(arrays)
        return sum(x.seconds or 0 for x in recorded.events if x.command is Command.LAUNCH)

    count = 1
    seconds(arrays := arguments(count))  # a GPU's driver compiles at the first call
    while (taken := seconds(arrays)) < _PROBE_SECONDS / 2 and count < most:
        count = min(most, count * min(64, math.ceil(_PROBE_SECONDS / max(taken, 1e-6))))
        arrays = arguments(count)
    return [count / seconds(arrays) for _ in range(_RUNS)]
