"""The CPUs and GPUs that Tilewright compiles for, as data."""

from tilewright.targets.gpus import GPUS, Gpu
from tilewright.targets.table import CPUS, Cpu, VectorUnit
from tilewright.targets.target import Target, Targets

__all__ = ["CPUS", "GPUS", "Cpu", "Gpu", "Target", "Targets", "VectorUnit"]
