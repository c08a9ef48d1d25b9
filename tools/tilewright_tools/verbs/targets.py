import argparse
from collections.abc import Iterator

from tilewright.schedule.traits import register_tile
from tilewright.targets import CPUS, GPUS, Target
from tilewright.targets.table import KIB
from tilewright.toolchain.resolve_targets import HOST, resolve_target
from tilewright_runtime import LoadError
from tilewright_runtime.format.gpu_info import TITLES, UNLIMITED, Present
from tilewright_runtime.gpus.finding import present


def add_arguments(_parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this verb has no arguments."""


def run(_args: argparse.Namespace) -> None:
    print("\n\n".join("\n".join(table) for table in (_cpus(), _gpus(), _devices())))


def _cpus() -> Iterator[str]:
    host = resolve_target(HOST).target
    assert isinstance(host, Target)
    yield f"{'target':28}{'architecture':14}{'vectors':9}{'L2':>9}  register tile"
    for name, cpu in {f"{HOST} ({host.name})": host.cpu, **CPUS}.items():
        rows, columns = register_tile(cpu.vectors, None)
        cache = f"{cpu.l2_bytes // KIB} KiB"
        yield f"{name:28}{cpu.architecture:14}{cpu.vectors.name:9}{cache:>9}  {rows}x{columns}"


def _gpus() -> Iterator[str]:
    yield f"{'GPU target':28}{'subgroup':14}{'workgroup memory':>18}  matrix units"
    for name, gpu in GPUS.items():
        memory = f"{gpu.workgroup_bytes // KIB} KiB"
        unit = ", ".join(gpu.matrix_units) or "-"
        yield f"{name:28}{gpu.subgroup_size:<14}{memory:>18}  {unit}"


def _devices() -> Iterator[str]:
    yield "devices present; the first of each kind is the target of that name"
    for api in TITLES:
        try:
            lines = list(map(_describe, present(api)))
        except LoadError as error:
            lines = [f"none: {error}"]
        yield from (f"{api:8}{line}" for line in lines)


def _describe(device: Present) -> str:
    info = device.info
    facts = [
        f"subgroup {info.subgroup_size}",
        f"{info.workgroup_bytes // KIB} KiB of workgroup memory",
    ]
    if info.buffer_bytes != UNLIMITED:
        facts.append(f"buffers of {info.buffer_bytes >> 20} MiB")
    fitting = [name for name, x in GPUS.items() if x.api == info.api and not info.shortcomings(x)]
    return f"{device.name}: {', '.join(facts)}" + (
        f"; runs {', '.join(fitting)}" if fitting else ""
    )
