"""Resolves a target's name to its row in the table and to LLVM's description of it."""

import difflib
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.targets import table
from tilewright.targets.gpu_devices import gpu_device
from tilewright.targets.gpus import GPUS, THREADS, WORKGROUP_BYTES, Gpu
from tilewright.targets.table import CPUS, KIB, Cpu
from tilewright.targets.target import Target
from tilewright.toolchain.cpu_devices import cpu_device, describe, joined
from tilewright_runtime import CompileError, LoadError, UsageError
from tilewright_runtime.format.gpu_info import TITLES, VULKAN
from tilewright_runtime.gpus.finding import present
from tilewright_runtime.system.cpu import TILES, has_feature, host_architecture

HOST = "host"

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# The smallest L2 cache in the table.
_UNKNOWN_L2_BYTES = 256 * KIB
_AVX2, _AVX512 = {"avx2", "fma", "f16c"}, {"avx512f", "avx512bw", "avx512vl"}
# With the features that each needs, the best first.
_UNITS: dict[str, dict[table.VectorUnit, set[str]]] = {
    "x86_64": {
        table.AMX: {*_AVX512, "avx512vnni", "avx512bf16", TILES},
        table.AVX512_BF16: {*_AVX512, "avx512vnni", "avx512bf16"},
        table.AVX512_VNNI: {*_AVX512, "avx512vnni"},
        table.AVX512: _AVX512,
        table.AVX2_VNNI: {*_AVX2, "avxvnni"},
        table.AVX2: _AVX2,
    },
    "aarch64": {
        table.NEON_MMLA: {"dotprod", "fp16fml", "bf16", "i8mm"},
        table.NEON_BF16: {"dotprod", "fp16fml", "bf16"},
        table.NEON_FML: {"dotprod", "fp16fml"},
        table.NEON_DOT: {"dotprod"},
        table.NEON: set(),
    },
}

_LEAST_VULKAN: dict[str, Any] = {
    "features": ("int64", "int16", "int8", "storage16", "storage8", "subgroup_shuffle"),
    "workgroup_threads": THREADS,
    "workgroup_bytes": WORKGROUP_BYTES,
}


@dataclass(frozen=True)
class Resolved:
    target: Target | Gpu
    device: str
    """The `#hal.device.target` attribute that tells IREE the same."""
    fallbacks: tuple[Target, ...] = ()
    """The CPUs after the best one, if the target is a list."""

    @property
    def name(self) -> str:
        return ",".join(each.name for each in (self.target, *self.fallbacks))


@cache
def resolve_target(name: str) -> Resolved:
    if "," in str(name):
        return _resolve_list([each.strip() for each in name.split(",")])
    if name in CPUS:
        return Resolved(Target(name, CPUS[name]), cpu_device(name, CPUS[name].architecture))
    if gpu := GPUS.get(name) or (name in TITLES and _present_gpu(name)):
        return Resolved(gpu, gpu_device(gpu))
    if name != HOST:
        close = difflib.get_close_matches(str(name), [*CPUS, *GPUS, *TITLES], n=1)
        close = [each for each in GPUS if each.endswith(f":{name}")] or close
        hint = f"did you mean '{close[0]}'? " if close else ""
        raise UsageError(f"unknown target '{name}'; {hint}`tilewright targets` lists them")
    device = cpu_device(HOST, host_architecture())
    host = describe(device)
    return Resolved(Target(host.cpu, _host_cpu(host.cpu, host.features)), device)


def _resolve_list(names: list[str]) -> Resolved:
    devices: dict[Target, str] = {}
    for name in names:
        if name in GPUS or name in TITLES:
            raise UsageError(
                f"a list of targets holds CPUs alone, and {name} is a GPU; "
                "to split a model between the two, use --place"
            )
        resolved = resolve_target(name)
        assert isinstance(resolved.target, Target)
        if all(each.name != resolved.target.name for each in devices):
            devices[resolved.target] = resolved.device

    def rank(target: Target) -> tuple[object, ...]:
        """Ranks a CPU by its vectors' width, then by its dot products, then by other features."""
        unit, features = target.cpu.vectors, describe(devices[target]).features
        rates = [getattr(unit.microkernel(x), "products", 0) for x in ("bf16", "i8")]
        rates.append(unit.for_bytes().products)
        return unit.lanes, *rates, len(features), target.name

    best, *rest = ranked = sorted(devices, key=rank, reverse=True)
    return Resolved(best, joined(devices[each] for each in ranked), tuple(rest))


def _present_gpu(api: str) -> Gpu:
    """Returns the target for this machine's GPU.

    A Vulkan device is taken as it describes itself.
    """
    example = next(name for name in GPUS if name.startswith(api))
    advice = f"to compile for another machine, name an architecture, as in {example}"
    try:
        device = present(api)[0]
    except LoadError as error:
        raise CompileError(
            f"the target '{api}' is this machine's GPU, but {error}; {advice}"
        ) from None
    if api != VULKAN:
        if (best := device.info.best_target) is None:
            raise CompileError(f"no target runs on {device.name}, which is {device.info.name}")
        return GPUS[best]
    if lacks := device.info.shortcomings(replace(device.info, **_LEAST_VULKAN)):
        raise CompileError(f"our kernels cannot run on {device.name}, which {' and '.join(lacks)}")
    own = Gpu(**asdict(device.info), is_software=device.is_software)
    # Indices have 32 bits, and count bytes.
    return replace(own, buffer_bytes=min(own.buffer_bytes, 2**31 - 1))


def _host_cpu(llvm_name: str, features: list[str]) -> Cpu:
    """Describes this CPU by what it shows, since a virtual machine may hide features and cache."""
    architecture = host_architecture()
    # A unit needs features that LLVM will build for, and that the runtime will find when it loads.
    units, has = _UNITS.get(architecture, {}).items(), set(filter(has_feature, [*features, TILES]))
    vectors = next((unit for unit, needs in units if needs <= has), None)
    if vectors is None:
        raise CompileError(f"this CPU ({llvm_name}) has none of AVX-512, AVX2 with FMA, and NEON")
    row = CPUS.get(llvm_name, Cpu(architecture, vectors, _UNKNOWN_L2_BYTES))
    return replace(row, vectors=vectors, l2_bytes=host_l2_bytes() or _UNKNOWN_L2_BYTES)


def host_l2_bytes() -> int | None:
    for entry in sorted(_CACHES.glob("index*")):
        try:
            if (entry / "level").read_text().strip() == "2":
                return int((entry / "size").read_text().strip().removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return None
