"""Packs what a GPU machine needs in order to check and time our kernels: a zip file that runs.

tools/gpu-bundle --target cuda:sm_90a -o bundle.zip
python bundle.zip        # there, with only PyTorch, and transformers for the two models
"""

import argparse
import json
import multiprocessing
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from iree.compiler.tools.binaries import find_tool

import gpu_cases
import tilewright as tw
import tilewright_runtime
from gpu_cases import Case
from gpu_schedules import rivals
from iree_peer import torch_dialect
from tilewright import pipeline
from tilewright.core.options import Options, parse_places
from tilewright.core.unit import Unit
from tilewright.frontend.caching import Caching
from tilewright.frontend.sources import import_hugging_face, import_model
from tilewright.mlir import ir, ops
from tilewright.schedule.gpu_variants import GpuVariant, gpu_schedule
from tilewright.schedule.schedules import Schedule, is_scheduled, record_schedules
from tilewright.targets import Gpu
from tilewright.targets.gpu_devices import gpu_device
from tilewright.toolchain.resolve_targets import resolve_target
from tilewright_runtime.system.threads import usable_threads

_HERE = Path(__file__).parent
_SCRIPTS = {"gpu_check.py": "__main__.py"} | {
    x: x for x in ("gpu_cases.py", "gpu_worker.py", "harness.py", "limits.py")
}
_MAX_BYTES = 60_000_000
# The versions of glibc for which the runtime's dependencies have wheels.
_GLIBC = ("2_17", "2_27", "2_28")
_CPUS = {"x86-64-v3": "x86-64-v4,x86-64-v3", "cortex-a72": "cortex-a72"}[gpu_cases.ANY_CPU]
_STOCK_LEVELS = ("O0", "O3")
_STOCK_SECONDS = 30
# IREE's table lacks these, and the driver compiles an earlier GPU's PTX for them.
_STOCK_TARGETS = {"sm_90": "sm_89", "sm_90a": "sm_89", "sm_100": "sm_89"}

Files = Iterator[tuple[str, bytes]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", required=True, help="a GPU of `tilewright targets`")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="in a case's name")
    parser.add_argument(
        "--python",
        default="{}.{}".format(*sys.version_info),
        help="the version on that machine, for which wheels are packed; `none` packs none",
    )
    args = parser.parse_args()
    try:
        gpu = resolve_target(args.target).target
    except tw.Error as error:
        parser.error(str(error))
    if not isinstance(gpu, Gpu):
        parser.error(f"{args.target} is not a GPU")
    chosen = {
        seed: case
        for seed, case in enumerate(gpu_cases.cases(gpu.is_software))
        if any(word in case.name for word in args.only)
    }
    if not chosen:
        parser.error("no case has such a word in its name")
    with (
        zipfile.ZipFile(args.output, "w", zipfile.ZIP_DEFLATED) as bundle,
        ProcessPoolExecutor(usable_threads(), multiprocessing.get_context("spawn")) as pool,
    ):
        compiled = pool.map(partial(_programs, target=args.target, gpu=gpu), chosen)
        for name, contents in _software(args.python):
            bundle.writestr(name, contents)
        for (seed, case), files in zip(chosen.items(), compiled, strict=True):
            print(case.name, flush=True)
            for name, contents in files:
                bundle.writestr(f"{seed}/{name}.vmfb", contents)
        settings = {"small": gpu.is_software, "cases": {x: chosen[x].name for x in chosen}}
        bundle.writestr("bundle.json", json.dumps(settings))
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 1e6:.1f} MB")
    if size > _MAX_BYTES:
        raise SystemExit(f"the bundle is over {_MAX_BYTES / 1e6:.0f} MB")


def dependencies() -> list[str]:
    """Names what the runtime needs on a GPU, except NumPy, which PyTorch's machine has."""
    project = tomllib.loads((_HERE.parent / "runtime/pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["iree"]]
    return [name for each in needed if (name := re.split("[<=>!]", each)[0]) != "numpy"]


def _software(python: str) -> Files:
    for source, name in _SCRIPTS.items():
        yield name, (_HERE / source).read_bytes()
    runtime = Path(tilewright_runtime.__file__).parent
    for path in runtime.rglob("*.py"):
        yield str(path.relative_to(runtime.parent)), path.read_bytes()
    if python == "none":
        return
    machine = platform.machine()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", folder]
        command += ["--only-binary=:all:", f"--python-version={python}"]
        command += [f"--platform=manylinux_{each}_{machine}" for each in _GLIBC]
        if subprocess.run([*command, *(f"{x}=={version(x)}" for x in dependencies())]).returncode:
            raise SystemExit(f"pip finds no wheels for Python {python}")
        yield from ((f"wheels/{x.name}", x.read_bytes()) for x in Path(folder).iterdir())


def _programs(seed: int, target: str, gpu: Gpu) -> list[tuple[str, bytes]]:
    """Returns the name and the contents of each compiled file of one case."""
    warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's own code
    case = gpu_cases.cases(gpu.is_software)[seed]
    operands = case.operands(seed)
    files = [("ours", _ours(case, operands, target))]
    if case.has_schedules:
        with _dispatched(case, operands, target) as (unit, _):
            default = gpu_schedule(_only_kernel(unit)).variants[-1]
        for number, rival in enumerate(rivals(default, gpu, "attention" in case.name)):
            files.append((f"rival-{number}", _ours(case, operands, target, rival)))
    if case.scales:
        files.append(("cpu", _ours(case, operands, _CPUS)))
    if case.has_stock and not isinstance(model := case.make_model(), torch.nn.Module):
        files += _stock(model, operands, gpu)
    return files


def _ours(
    case: Case, operands: Sequence[torch.Tensor], target: str, rival: GpuVariant | None = None
) -> bytes:
    with (
        _dispatched(case, operands, target) as (unit, options),
        tempfile.TemporaryDirectory() as folder,
    ):
        if rival is not None:
            record_schedules(_only_kernel(unit), [Schedule((rival,))])
        pipeline.build(unit, path := Path(folder, "program.vmfb"), options)
        return path.read_bytes()


@contextmanager
def _dispatched(
    case: Case, operands: Sequence[torch.Tensor], target: str
) -> Iterator[tuple[Unit, Options]]:
    """Yields the case's IR once its kernels have their schedules."""
    model, count, settings = case.make_model(), len(case.arguments), dict(case.options)
    options = Options(target, place=parse_places(settings.pop("place", None)), **settings)
    with tempfile.TemporaryDirectory() as folder, pipeline.compilation(options):
        if isinstance(model, gpu_cases.Decoder):
            model.model.bfloat16().save_pretrained(folder)
            unit = import_hugging_face(folder, Caching())
        else:
            ours = (lambda *given: model(*given, *operands[count:])) if case.weights else model
            shapes = [{0: torch.export.Dim.DYNAMIC}, None] if case.has_dynamic_rows else None
            unit = import_model(ours, operands[:count], {}, shapes)
        pipeline.run_stages(unit, options, "dispatch")
        yield unit, options


def _only_kernel(unit: Unit) -> ir.Operation:
    (op,) = filter(is_scheduled, ops.walk(unit.op))
    return op


def _stock(
    function: Callable[..., torch.Tensor], operands: Sequence[torch.Tensor], gpu: Gpu
) -> Files:
    """Yields stock IREE's builds, with static sizes, its best, and the weights as arguments."""
    module = torch.nn.Module()
    module.forward = lambda *given: function(*given)
    source, flags = torch_dialect(torch.export.export(module, tuple(operands))), []
    if gpu.api == "vulkan":  # IREE's default for Vulkan reads f16 wrongly
        devices = f"hal.device.targets = [{gpu_device(gpu)}]"
        source = source.replace("module {", f"module attributes {{{devices}}} {{", 1)
    else:
        back_end = "rocm" if gpu.api == "hip" else gpu.api
        chip = _STOCK_TARGETS.get(gpu.architecture, gpu.architecture)
        flags = [f"--iree-hal-target-device={gpu.api}", f"--iree-{back_end}-target={chip}"]
    for level in _STOCK_LEVELS:
        command = [find_tool("iree-compile"), "-", *flags, f"--iree-opt-level={level}"]
        try:
            done = subprocess.run(
                command,
                input=source.encode(),
                capture_output=True,
                timeout=_STOCK_SECONDS,
                check=True,
            )
        except subprocess.TimeoutExpired:
            print(f"  stock IREE does not compile it in {_STOCK_SECONDS} s")
            return
        except subprocess.CalledProcessError:
            print(f"  stock IREE cannot compile it at {level}")
        else:
            yield f"stock-{level}", done.stdout


if __name__ == "__main__":
    main()
