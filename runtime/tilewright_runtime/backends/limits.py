"""Refuses a call that is too large, before it allocates anything."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.errors import ArgumentError, RunError
from tilewright_runtime.format import sizes
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.system.threads import control_groups, read_or_empty

MAX_ELEMENTS = 2**31 - 1
"""In any one tensor. IREE's own kernels index parts of some with 32 bits."""

# Linux grants memory that it does not have, and kills the process that then uses it.
SURELY_FREE_BYTES = 64 << 20


class CallTooLarge(RunError):
    """A call was refused for lack of memory before it started."""


def check_size(signature: Signature, arguments: Sequence[Any], known: Mapping[str, int]) -> None:
    counts = [math.prod(argument.shape) for argument in arguments]
    results = [
        math.prod(sizes.evaluate(str(size), known) or 0 for size in spec.shape)
        for spec in signature.outputs
    ]
    inner = [sizes.evaluate(formula, known) or 0 for formula in signature.element_counts]
    if (largest := max([0, *counts, *results, *inner])) > MAX_ELEMENTS:
        raise ArgumentError(
            f"with these sizes a tensor has {largest:,} elements, and the limit is "
            f"{MAX_ELEMENTS:,}; split the call"
        )
    copied = [0 if tensors.is_dense(x) else n for x, n in zip(arguments, counts, strict=True)]
    specs = zip([*signature.inputs, *signature.outputs], [*copied, *results], strict=True)
    admit(sum(count * spec.dtype.numpy.itemsize for spec, count in specs), CallTooLarge)


def admit(needed: int, error: type[RunError] = RunError) -> None:
    """Raises the error unless so many bytes are available."""
    if needed > SURELY_FREE_BYTES and needed > (free := available_bytes()):
        raise error(
            f"the call needs at least {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
            "are available; split the call"
        )


def available_bytes() -> float:
    """What the machine has free, within the limits of the process's control groups."""
    found = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+)", read_or_empty(Path("/proc/meminfo")))
    free = sum(int(each) << 10 for each in found) if found else math.inf
    return min([free, *map(_room_in, control_groups("memory"))])


def _room_in(group: Path) -> float:
    """The bytes by which a control group of either version is under its limit."""
    limit = "".join(read_or_empty(group / x) for x in ("memory.max", "memory.limit_in_bytes"))
    if not limit.strip().isdecimal():
        return math.inf
    used = re.findall(r"^(?:anon|total_rss) (\d+)", read_or_empty(group / "memory.stat"), re.M)
    return int(limit) - sum(map(int, used))
