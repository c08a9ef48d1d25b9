"""Runs kernels for CUDA and HIP on the CPU, unchanged, as the stage `kernels` leaves them.

All the threads of a workgroup advance together, as the lanes of numpy arrays. The matrix
instructions and the copies follow the vendors' manuals, and know nothing of the compiler's tables.
A race, an access out of bounds or a misaligned address raises `Fault`.
"""

from simulator.memory import Fault
from simulator.program import simulate

__all__ = ["Fault", "simulate"]
