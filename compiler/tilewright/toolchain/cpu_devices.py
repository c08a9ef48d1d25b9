"""IREE's `#hal.device.target` for CPUs, which has an executable target for each."""

import re
from collections.abc import Iterable

from tilewright.core.options import Options
from tilewright.mlir import ir
from tilewright.toolchain import iree_tools
from tilewright_runtime.format.manifest import TargetInfo

_DEVICE_PASSES = (
    "iree-hal-assign-target-devices{targetDevices=local}",
    "iree-hal-materialize-target-devices",
    "iree-hal-resolve-device-aliases",
)
_EXECUTABLE_TARGET = re.compile(r"#hal\.executable\.target<.*?}>")


def cpu_device(cpu: str, architecture: str) -> str:
    """Asks IREE for a CPU's device attribute, since only LLVM knows its features and layout."""
    flags = [
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
        f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf",
        # Where its own microkernels for mmt4d lack a tile, they flush subnormal f16 to zero.
        "--iree-llvmcpu-enable-ukernels=none",
    ]
    with ir.Context(), ir.Location.unknown():
        module = iree_tools.run_pipeline(
            ir.Module.create(), ",".join(_DEVICE_PASSES), Options(), flags
        )
        return str(module.body.operations[0].attributes["initial_value"])


def joined(devices: Iterable[str]) -> str:
    """Returns one device that has the executable targets of all these."""
    targets = [target for each in devices for target in _EXECUTABLE_TARGET.findall(each)]
    return f'#hal.device.target<"local", [{", ".join(targets)}]> : !hal.device'


def parts_of(device: str) -> list[str]:
    """Splits a device into one for each executable target, which undoes `joined`."""
    return [joined([each]) for each in _EXECUTABLE_TARGET.findall(device)]


def describe(device: str) -> TargetInfo:
    """Describes the first CPU in the text of a device or of an executable target."""
    name, flags, triple = (
        re.findall(rf'\b{key} = "([^"]*)"', device)[0]
        for key in ("cpu", "cpu_features", "target_triple")
    )
    features = sorted({flag[1:] for flag in flags.split(",") if flag.startswith("+")})
    return TargetInfo(name, triple.partition("-")[0], features)
