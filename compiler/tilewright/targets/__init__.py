"""The CPUs that Tilewright compiles for, as data."""

from tilewright.targets.resolve import resolve_target
from tilewright.targets.table import CPUS, Cpu, VectorUnit
from tilewright.targets.target import Target

__all__ = ["CPUS", "Cpu", "Target", "VectorUnit", "resolve_target"]
