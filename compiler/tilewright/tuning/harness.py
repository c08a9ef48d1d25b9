"""Builds and times a program that launches one kernel many times. Worker processes call this."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright import pipeline
from tilewright.codegen.common.executable import Executable
from tilewright.codegen.kinds import define_kernel, spaces_of
from tilewright.core import weight_table
from tilewright.core.options import Options
from tilewright.core.unit import ENTRY, Unit
from tilewright.frontend.import_mlir import import_mlir
from tilewright.mlir import func, ir, ops, tensors
from tilewright.mlir.attributes import index_attribute
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar, integer
from tilewright.schedule.tuning_log import Fields
from tilewright.targets import Targets
from tilewright.tuning.pairs import Pairs, check_answers, turns
from tilewright_runtime import Program, load
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.examples import aligned, random_array
from tilewright_runtime.format.manifest import CPU
from tilewright_runtime.timing import time_calls

_LEAST_PAIRS, _MOST_SECONDS, _PRECISION = 9, 0.7, 0.005


@dataclass(frozen=True)
class Buffer:
    element: str
    count: int
    values: Path | None = None
    """The .npy file with the bytes of a constant operand. Other operands get generated values."""

    @property
    def nbytes(self) -> int:
        return self.count * DTYPES[self.element].numpy.itemsize

    def filled(self, seed: int) -> np.ndarray:
        """Returns the buffer's bytes. Generated floats are random. Integers are 0, since they may
        be indices, and booleans are true, since they may be a mask that should hide nothing."""
        dtype = DTYPES[self.element]
        if self.values:
            return np.load(self.values).view(np.int8)
        if "f" in dtype.name:
            values = random_array(dtype, [self.count], seed)
        else:
            values = np.full(self.count, dtype.name == "i1", dtype.numpy)
        return weight_table.as_bytes(values).view(np.int8)


@dataclass(frozen=True)
class Harness:
    source: Path
    """The MLIR file that holds the dispatch function."""
    position: int
    """The index of the search space to tune, in the function's `spaces_of`."""
    operands: list[Buffer | int]
    results: list[Buffer]
    launches: int
    copies: int
    """The number of copies of each operand. Launches cycle through them to miss the cache."""

    def build(self, schedule: Fields, output: Path) -> None:
        options = Options()
        with pipeline.compilation(options):
            unit = Unit.read(self.source)
            (function,), targets = unit.functions(), Targets.of(unit.op)
            space = spaces_of(function, targets.cpus[0].cpu)[self.position]
            space.record_alone(space.parse(schedule))
            self._emit_entry(unit, define_kernel(function, CPU, targets))
            function.erase()
            import_mlir(unit).stage = "dispatch"
            pipeline.build(unit, output, options)

    def measure(
        self, path: Path, rival_path: Path, threads: int, tolerance: float, best_speedup: float
    ) -> Pairs:
        """Times one launch of the candidate and of its rival, in pairs.

        Stops when the speedup is precise or clearly below `best_speedup`, or when time is up.
        Raises Failure if the two programs' answers differ.
        """
        programs, arguments = [load(x, threads) for x in (path, rival_path)], self._arguments(0)
        # Run on other inputs first. Otherwise a kernel that leaves part of its result unwritten
        # could pass, because recycled memory still holds the right answer.
        programs[1].call_flat(self._arguments(1))
        results, expected = (self._answers(each, arguments) for each in programs)
        check_answers(results, expected, tolerance)
        times: list[list[float]] = [[], []]
        pairs, deadline = Pairs(*times), time.monotonic() + _MOST_SECONDS

        def is_done() -> bool:
            is_beaten = pairs.speedup + 2 * pairs.uncertainty < best_speedup
            return is_beaten or pairs.uncertainty < _PRECISION or time.monotonic() > deadline

        for at in turns(2, _LEAST_PAIRS, is_done):
            times[at].append(time_calls(programs[at], arguments, 0, least=1)[0] / self.launches)
        return pairs

    def _arguments(self, seed: int) -> list[np.ndarray]:
        buffers = [each for each in self.operands if isinstance(each, Buffer)]
        filled = (each.filled(seed * len(buffers) + at) for at, each in enumerate(buffers))
        return [aligned(values) for values in filled for _ in range(self.copies)]

    def _answers(self, program: Program, arguments: list[np.ndarray]) -> list[np.ndarray]:
        results = zip(program.call_flat(arguments), self.results, strict=True)
        return [result.view(DTYPES[each.element].numpy) for result, each in results]

    def _emit_entry(self, unit: Unit, executable: Executable) -> None:
        """Emits the entry point. Each launch overwrites the results of the one before, which forces
        the launches to run in sequence."""
        buffers = [x for x in self.operands if isinstance(x, Buffer) for _ in range(self.copies)]
        inputs = [tensors.tensor_type([each.nbytes], integer(8)) for each in buffers]
        outputs = [tensors.tensor_type([None], integer(8))] * len(self.results)
        with ir.InsertionPoint(ops.body(unit.op)):
            entry = func.FuncOp(ENTRY, (inputs, outputs))
        with ir.InsertionPoint(entry.add_entry_block()):
            remaining, choices = iter(entry.arguments), []
            for each, own in zip(
                self.operands, ops.body(executable.function).arguments, strict=True
            ):
                if isinstance(each, Buffer):
                    choices.append([next(remaining) for _ in range(self.copies)])
                elif isinstance(own.type, ir.IndexType):
                    choices.append([Index(each).value])
                else:
                    choices.append([Scalar.constant(each, own.type).value])
            lengths, results = [Index(each.nbytes).value for each in self.results], list[ir.Value]()
            for launch in range(self.launches):
                operands = [each[launch % len(each)] for each in choices]
                dispatch = executable.call([*operands, *results], lengths)
                if results:
                    end = len(dispatch.opview.arguments)
                    tied = map(index_attribute, range(end - len(results), end))
                    dispatch.attributes["tied_operands"] = ir.ArrayAttr.get(list(tied))
                results = list(dispatch.results)
            func.ReturnOp(results)
