import argparse

from tilewright.targets import CPUS, resolve_target
from tilewright.targets.resolve import HOST
from tilewright.targets.table import KIB
from tilewright.tiling.heuristics import register_tile


def add_arguments(_parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(_args: argparse.Namespace) -> None:
    host = resolve_target(HOST).target
    print(f"{'target':28}{'architecture':14}{'vectors':9}{'L2':>9}  register tile")
    for name, cpu in {f"{HOST} ({host.name})": host.cpu, **CPUS}.items():
        rows, columns = register_tile(cpu.vectors, None)
        cache = f"{cpu.l2_bytes // KIB} KiB"
        print(f"{name:28}{cpu.architecture:14}{cpu.vectors.name:9}{cache:>9}  {rows}x{columns}")
