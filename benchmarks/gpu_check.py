"""The script of a GPU bundle: checks every answer, and times it beside PyTorch and stock IREE.

All operands and results stay on the device, and each call waits for its result. PyTorch's products
are cuBLAS's or hipBLAS's, without TF32.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from iree.runtime import _binding as hal

import gpu_cases
import harness
import tilewright_runtime
from tilewright_runtime import DeviceTensor
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.devices import vm_instance
from tilewright_runtime.dtypes import find_dtype
from tilewright_runtime.gpus.finding import suitable
from tilewright_runtime.instance import IREE_FAILURES

_TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 only checks")
    rounds = parser.parse_args().rounds
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as unpacked, torch.no_grad():
        folder = Path(__file__).parent
        if folder.is_file():
            shutil.unpack_archive(folder, unpacked, "zip")
            folder = Path(unpacked)
        settings = json.loads((folder / "bundle.json").read_text())
        cases, wrong = gpu_cases.cases(settings["small"]), []
        _print_device(folder / str(settings["seeds"][0]))
        peer = "PyTorch (cuBLAS)" if _TORCH_DEVICE == "cuda" else "PyTorch on the CPU"
        harness.print_header(
            ["ms for one call", "error", "Tilewright", peer, "stock IREE", "our GFLOP/s"]
        )
        for seed in settings["seeds"]:
            try:
                is_right = _run(cases[seed], cases[seed].operands(seed), folder / str(seed), rounds)
            except tilewright_runtime.Error as error:
                is_right = False
                harness.print_row(cases[seed].name, error, *"----")
            wrong += [] if is_right else [cases[seed].name]
    if wrong:
        raise SystemExit(f"\nfailed: {'; '.join(wrong)}")
    print(f"\nAll {len(settings['seeds'])} answers are right.")


def _print_device(folder: Path) -> None:
    needed = Artifact(folder / "ours.vmfb").manifest.gpu
    assert needed is not None
    try:
        device = suitable(needed)
    except tilewright_runtime.LoadError as error:
        raise SystemExit(str(error)) from None
    notice = "; it is software, so the times say nothing of a GPU" * device.is_software
    print(f"{needed.name} on {device.name}{notice}\n")


def _run(case: gpu_cases.Case, operands: Sequence[torch.Tensor], folder: Path, rounds: int) -> bool:
    program = tilewright_runtime.load(folder / "ours.vmfb")
    moved = [program.to_device(each) for each in operands]
    given, stored = moved[: len(case.arguments)], np.load(folder / "expected.npy")
    errors, exact = [], gpu_cases.exact(case, operands, _TORCH_DEVICE)
    for expected, samples in zip(exact, stored, strict=True):
        result = program.on_device(*given).torch()
        errors += [
            _error(result, expected),
            harness.relative_error(gpu_cases.sampled(result), samples),
        ]
    engines = {"ours": lambda: program.on_device(*given), "torch": _eager(case, operands)}
    remark = "-"
    for path in sorted(folder.glob("stock-*.vmfb")):
        try:
            engine = _stock(path, moved, result.dtype)
            if _error(engine().torch(), exact[0]) <= case.tolerance:
                engines[path.stem] = engine
            else:
                remark = "wrong"
        except IREE_FAILURES:
            remark = "fails"
    cells = ["-", "-", "right" if len(engines) > 2 else remark, "-"]
    if rounds:
        times = harness.race(engines, rounds)
        cells[:2] = (harness.milliseconds(times[name]) for name in ("ours", "torch"))
        cells[2] = (
            harness.milliseconds(harness.fastest(times, "stock")) if len(times) > 2 else remark
        )
        cells[3] = f"{case.flops / times['ours'] / 1e9:.4g}" if case.flops else "-"
    harness.print_row(case.name, f"{np.max(errors):.1e}", *cells)
    return bool(np.max(errors) <= case.tolerance)


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return harness.relative_error(result.double(), expected.cpu().numpy())


def _eager(case: gpu_cases.Case, operands: Sequence[torch.Tensor]) -> harness.Engine:
    """It gets weights that are already widened, since it has no product of two types."""
    model, tensors = case.make_model(), [x.to(_TORCH_DEVICE, operands[0].dtype) for x in operands]
    if isinstance(model, torch.nn.Module):
        model.to(_TORCH_DEVICE)
    wait = torch.cuda.synchronize if _TORCH_DEVICE == "cuda" else lambda: None
    return lambda: (model(*tensors), wait())


def _stock(path: Path, operands: Sequence[DeviceTensor], result: torch.dtype) -> harness.Engine:
    memory, dtype = operands[0].memory, find_dtype(result)
    assert dtype is not None
    module = hal.VmModule.copy_buffer(vm_instance(), path.read_bytes())
    context = hal.VmContext(vm_instance(), [memory.binding.module, module])
    function = module.lookup_function("main")

    def call() -> Any:
        inputs, outputs = hal.VmVariantList(len(operands)), hal.VmVariantList(1)
        for each in operands:
            inputs.push_ref(each.view)
        context.invoke(function, inputs, outputs)
        return DeviceTensor(memory, outputs.get_as_ref(0), dtype, is_torch=True)

    return call


if __name__ == "__main__":
    main()
