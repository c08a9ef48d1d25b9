"""Does the steps of a GPU bundle that `gpu_check` sends it, and replies with their rows.

All operands and results stay on the device, and each call waits for its result. PyTorch's
contractions are cuBLAS's or hipBLAS's, without TF32, and its attention is the one that it chooses.
"""

import contextlib
import copy
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from iree.runtime import _binding as hal
from torch.profiler import ProfilerActivity, profile

import gpu_cases
import harness
import tilewright_runtime as runtime
from harness import Engine
from tilewright_runtime import tensors
from tilewright_runtime.backends.iree.devices import vm_instance
from tilewright_runtime.backends.iree.gpu_memory import open_gpu
from tilewright_runtime.backends.iree.instance import IREE_FAILURES
from tilewright_runtime.dtypes import DType, find_dtype
from tilewright_runtime.system.threads import usable_cpus

_FOLDER = Path(__file__).parent
_HAS_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _HAS_GPU else "cpu"
_PROFILED_CALLS = 15
# Many times any GPU's last cache.
_STREAM_BYTES = 1 << 30

Rows = Iterator[list[object]]


class Wrong(Exception):
    pass


class Trial:
    """One case of the bundle, with a method that yields its rows for each table."""

    def __init__(self, seed: int, rounds: int) -> None:
        small = json.loads((_FOLDER / "bundle.json").read_text())["small"]
        self._case, self._rounds = gpu_cases.cases(small)[seed], rounds
        self._folder, self._operands = _FOLDER / str(seed), self._case.operands(seed)
        self._model = self._case.make_model()

    def check(self) -> Rows:
        """Checks two calls, since a program may have state."""
        errors = [self._error(self._default(), exact) for exact in self._exact]
        yield [f"{max(errors):.1e}", f"{self._case.tolerance:.1e}"]

    def time(self) -> Rows:
        engines = {"ours": self._default, "torch": self._eager(_DEVICE)}
        for path in sorted(self._folder.glob("stock-*.vmfb")):
            try:
                self._error((stock := self._stock(path))(), self._exact[0])
            except (Wrong, *IREE_FAILURES):
                continue
            engines[path.stem] = stock
        calls = harness.race(engines, self._rounds, pause=0)
        kernels = {name: self._kernel_seconds(engine) for name, engine in engines.items()}

        def cells(times: dict[str, float]) -> list[str]:
            stock = harness.fastest(times, "stock") if len(times) > 2 else 0
            return list(map(_microseconds, (times["ours"], times["torch"], stock)))

        yield [*cells(calls), *cells(kernels), self._rate(kernels["ours"] or calls["ours"])]

    def rivals(self) -> Rows:
        for path in [self._folder / "ours.vmfb", *sorted(self._folder.glob("rival-*.vmfb"))]:
            engine = self._ours(program := runtime.load(path))
            self._error(engine(), self._exact[0])
            seconds = (
                self._kernel_seconds(engine) or harness.race({"": engine}, self._rounds, 0)[""]
            )
            schedule = program.manifest.dispatches[0].schedule[0].removeprefix("any rows: ")
            yield [schedule + " (the default)" * (path.stem == "ours"), _microseconds(seconds)]

    def scale(self) -> Rows:
        eager, first, cpus = self._eager("cpu"), 0.0, len(usable_cpus())
        for threads in sorted({cpus, *(1 << x for x in range(cpus.bit_length()))}):
            torch.set_num_threads(threads)
            ours = self._ours(runtime.load(self._folder / "cpu.vmfb", threads, check_weights=False))
            self._error(ours(), self._exact[0])
            times = harness.race({"ours": ours, "torch": eager}, self._rounds)
            first = first or times["ours"]
            yield [
                threads,
                *(harness.figure(seconds * 1e3) for seconds in times.values()),
                f"{first / times['ours']:.1f}x",
            ]

    @cached_property
    def _default(self) -> Engine:
        return self._ours(self._program)

    @cached_property
    def _program(self) -> runtime.Program:
        return runtime.load(self._folder / "ours.vmfb")

    @cached_property
    def _exact(self) -> list[torch.Tensor]:
        eager = self._eager(_DEVICE, torch.float64)
        return [eager().clone() for _ in range(2)]

    def _ours(self, program: runtime.Program) -> Engine:
        given = self._operands[: len(self._case.arguments)]
        if isinstance(self._model, gpu_cases.Decoder):
            program(self._model.prompt, torch.arange(gpu_cases.POSITION))
            given.append(torch.tensor([gpu_cases.POSITION]))
        if program.manifest.gpu is None:
            return partial(program, *given)
        return partial(program.on_device, *map(program.to_device, given))

    def _eager(self, device: str, dtype: torch.dtype | None = None) -> Engine:
        """Returns PyTorch's call. It cannot multiply two types, so it gets both in the wider."""
        model, first = copy.deepcopy(self._model), self._operands[0]
        dtype = dtype or (first.dtype if first.is_floating_point() else torch.float32)
        given = [x.to(device, dtype if x.is_floating_point() else None) for x in self._operands]
        if isinstance(model, torch.nn.Module):
            model.to(device, dtype)

        def call() -> torch.Tensor:
            result = model(*given)
            if device == "cuda":
                torch.cuda.synchronize()
            return result

        return call

    def _stock(self, path: Path) -> Engine:
        assert self._program.manifest.gpu is not None
        memory = open_gpu(self._program.manifest.gpu, 0)
        dtypes = [cast(DType, find_dtype(each.dtype)) for each in self._operands]
        arrays = map(tensors.checked_array, self._operands, dtypes)
        operands = list(map(memory.adopt, arrays, dtypes))
        module = hal.VmModule.copy_buffer(vm_instance(), path.read_bytes())
        context = hal.VmContext(vm_instance(), [memory.binding.module, module])
        function = module.lookup_function("main")

        def call() -> Any:
            inputs, outputs = hal.VmVariantList(len(operands)), hal.VmVariantList(1)
            for each in operands:
                inputs.push_ref(each)
            context.invoke(function, inputs, outputs)
            view = outputs.get_as_ref(0).deref(hal.HalBufferView)
            return runtime.DeviceTensor(memory, view, dtypes[0], is_torch=True)

        return call

    def _error(self, result: Any, exact: torch.Tensor) -> float:
        """Returns the largest error as a share of the result's scale, or raises `Wrong`."""
        values = result if torch.is_tensor(result) else result.torch()
        error = float((values.to(exact) - exact).abs().max() / exact.abs().max())
        if not error <= self._case.tolerance:
            raise Wrong(f"the error is {error:.1e}, and {self._case.tolerance:.1e} is allowed")
        return error

    def _kernel_seconds(self, engine: Engine) -> float:
        return _kernel_seconds(engine, is_cold=bool(self._case.streamed)) if _HAS_GPU else 0

    def _rate(self, seconds: float) -> str:
        if self._case.streamed and _HAS_GPU:
            rate, limit = (
                self._case.streamed / seconds,
                _STREAM_BYTES / _kernel_seconds(_stream().sum),
            )
            return f"{rate / 1e9:.0f} GB/s, {rate / limit:.0%} of {limit / 1e9:.0f}"
        return f"{self._case.flops / seconds / 1e12:.3g} TFLOP/s" if self._case.flops else "-"


@cache
def _stream() -> torch.Tensor:
    return torch.rand(_STREAM_BYTES // 4, device="cuda")


def _kernel_seconds(engine: Engine, is_cold: bool = False) -> float:
    """Returns the time that the device is busy in one call, by its driver's clock, or else 0.

    To empty the cache, a kernel that no case has reads other memory first.
    """
    other = _stream() if is_cold else None
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(_PROFILED_CALLS):
            if other is not None:
                other.argmin().item()
            engine()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for each in recording.events():
        is_emptying = is_cold and any(x in each.name for x in ("ArgMin", "Memset", "Memcpy DtoH"))
        if each.device_type.name == "CUDA" and not is_emptying:
            times[each.name].append(each.time_range.elapsed_us() / 1e6)
    # The medians, for a kernel that runs once in a call, and else the means.
    return sum(
        statistics.median(x) if len(x) <= _PROFILED_CALLS else sum(x) / _PROFILED_CALLS
        for x in times.values()
    )


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}" if seconds else "-"


def main(rounds: int, descriptor: int) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    with contextlib.redirect_stdout(sys.stderr):
        print(torch.cuda.get_device_name() if _HAS_GPU else "PyTorch has no GPU", end="; ")
        print(f"{harness.cpu_description()}; torch {torch.__version__}\n")
    trial = cache(partial(Trial, rounds=rounds))
    with open(descriptor, "w") as replies, torch.no_grad():
        for table, seed in map(json.loads, sys.stdin):
            rows, fault = list[list[object]](), None
            try:
                rows += getattr(trial(int(seed)), table)()
            except Exception as error:
                fault = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            print(json.dumps([rows, fault]), file=replies, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
