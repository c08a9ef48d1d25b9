"""Packs what a GPU machine needs in order to check and time our kernels: a zip file that runs.

python benchmarks/gpu_bundle.py --target cuda:sm_90 -o bundle.zip
python bundle.zip        # there, with only the runtime and PyTorch
"""

import argparse
import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import iree.compiler
import numpy as np
import torch

import gpu_cases
import tilewright as tw
from iree_peer import torch_dialect
from tilewright.targets import Gpu, resolve_target

_HERE = Path(__file__).parent
_SCRIPTS = {"gpu_check.py": "__main__.py"} | {
    x: x for x in ("gpu_cases.py", "harness.py", "limits.py")
}
_MAX_BYTES = 20_000_000
_STOCK_LEVELS = ("O0", "O3")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", required=True, help="a GPU of `tilewright targets`")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="in a case's name")
    args = parser.parse_args()
    try:
        gpu = resolve_target(args.target).target
    except tw.Error as error:
        parser.error(str(error))
    if not isinstance(gpu, Gpu):
        parser.error(f"{args.target} is not a GPU")
    is_small = gpu.is_software
    warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's own code
    chosen = [
        (seed, case)
        for seed, case in enumerate(gpu_cases.cases(is_small))
        if any(word in case.name for word in args.only)
    ]
    if not chosen:
        parser.error("no case has such a word in its name")
    with zipfile.ZipFile(args.output, "w", zipfile.ZIP_DEFLATED) as bundle:
        for source, name in _SCRIPTS.items():
            bundle.write(_HERE / source, name)
        for seed, case in chosen:
            print(case.name, flush=True)
            operands, model = case.operands(seed), case.make_model()
            files = dict(_ours(case, operands, args.target))
            if not isinstance(model, torch.nn.Module) and not (is_small and case.is_tiled):
                files.update(_stock(model, operands, args.target))
            for name, contents in files.items():
                bundle.writestr(f"{seed}/{name}", contents)
        seeds = [seed for seed, _ in chosen]
        bundle.writestr("bundle.json", json.dumps({"small": is_small, "seeds": seeds}))
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 1e6:.1f} MB")
    if size > _MAX_BYTES:
        raise SystemExit(f"the bundle is over {_MAX_BYTES / 1e6:.0f} MB")


def _ours(
    case: gpu_cases.Case, operands: Sequence[torch.Tensor], target: str
) -> Iterator[tuple[str, bytes]]:
    model, count = case.make_model(), len(case.arguments)
    ours = (lambda *given: model(*given, *operands[count:])) if case.weights else model
    shapes = [{0: torch.export.Dim.DYNAMIC}, None] if case.has_dynamic_rows else None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ours.vmfb")
        tw.compile(ours, operands[:count], None, shapes, target, **case.options).save(path)
        yield path.name, path.read_bytes()
    np.save(
        expected := io.BytesIO(),
        list(map(gpu_cases.sampled, gpu_cases.exact(case, operands, "cpu"))),
    )
    yield "expected.npy", expected.getvalue()


def _stock(
    function: Callable[..., torch.Tensor], operands: Sequence[torch.Tensor], target: str
) -> Iterator[tuple[str, bytes]]:
    """With static sizes, on which it does best, and with the weights as arguments."""
    module = torch.nn.Module()
    module.forward = lambda *given: function(*given)
    source, flags = torch_dialect(torch.export.export(module, tuple(operands))), []
    api, _, architecture = target.partition(":")
    if api == "hip" or (api == "cuda" and architecture not in ("", "sm_90")):
        back_end = "rocm" if api == "hip" else api
        flags = [f"--iree-hal-target-device={api}", f"--iree-{back_end}-target={architecture}"]
    else:  # IREE's table lacks sm_90, and its default for Vulkan reads f16 wrongly
        devices = f"hal.device.targets = [{resolve_target(target).device}]"
        source = source.replace("module {", f"module attributes {{{devices}}} {{", 1)
    for level in _STOCK_LEVELS:
        try:
            binary = iree.compiler.compile_str(
                source, extra_args=[*flags, f"--iree-opt-level={level}"]
            )
        except iree.compiler.CompilerToolError:
            print(f"  stock IREE cannot compile it at {level}")
        else:
            yield f"stock-{level}.vmfb", binary


if __name__ == "__main__":
    main()
