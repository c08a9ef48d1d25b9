"""Refuses a call that is too large, before it allocates anything."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright_runtime import tensors
from tilewright_runtime.errors import RunError
from tilewright_runtime.format.checks import COUNT, IN_PYTHON, Checker
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.system.threads import control_groups, read_or_empty

MAX_ELEMENTS = 2**31 - 1
"""The most elements of any tensor. IREE's own kernels index parts of some with 32 bits."""

# Linux grants memory that it does not have, and kills the process that then uses it.
SURELY_FREE_BYTES = 64 << 20


class CallTooLarge(RunError):
    """A call was refused for lack of memory before it started."""


def check_count(checker: Checker, elements: Any) -> None:
    text = f"with these sizes a tensor has {COUNT} elements, and the limit is {MAX_ELEMENTS:,}"
    checker.require(elements <= MAX_ELEMENTS, f"{text}; split the call", elements)


def check_counts(checker: Checker, signature: Signature, known: Mapping[str, Any]) -> list[Any]:
    """Checks the sizes of the outputs and inner tensors. Returns each output's, if it is known."""
    outputs = [spec.element_count for spec in signature.outputs]
    counts = dict.fromkeys([*signature.element_counts, *outputs])
    for formula in counts:
        counts[formula] = checker.interpreter.evaluate(formula, known)
        if counts[formula] is not None:
            check_count(checker, counts[formula])
    return [counts[formula] for formula in outputs]


def check_call(signature: Signature, arguments: Sequence[Any]) -> None:
    """Raises unless the arguments fit the signature, the limit on sizes, and the free memory."""
    known, counts = signature.check(arguments), [math.prod(each.shape) for each in arguments]
    check_count(IN_PYTHON, max(counts, default=0))
    results = [each or 0 for each in check_counts(IN_PYTHON, signature, known)]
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
    """Returns the machine's free memory, within the limits of the process's control groups."""
    found = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+)", read_or_empty(Path("/proc/meminfo")))
    free = sum(int(each) << 10 for each in found) if found else math.inf
    return min([free, *map(_room_in, control_groups("memory"))])


def _room_in(group: Path) -> float:
    """Returns the bytes by which a control group of either version is under its limit."""
    limit = "".join(read_or_empty(group / x) for x in ("memory.max", "memory.limit_in_bytes"))
    if not limit.strip().isdecimal():
        return math.inf
    used = re.findall(r"^(?:anon|total_rss) (\d+)", read_or_empty(group / "memory.stat"), re.M)
    return int(limit) - sum(map(int, used))
