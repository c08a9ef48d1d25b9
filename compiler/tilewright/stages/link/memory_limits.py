"""Holds a program to `--memory-limit`.

It must fit at the largest sizes that its signature allows. Where a size has no upper bound, it
must fit at the smallest, and a guard refuses any call that would not.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.analysis.costs.memory_report import Amount, dimension_names, largest_buffers, scopes
from tilewright.analysis.disassembly.footprints import footprints
from tilewright.core.options import KERNEL_SCOPES
from tilewright_runtime import CompileError
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.costs import Amounts, Scope, bytes_of
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.sizes import names_in

Limits = Sequence[tuple[str, int]]

_BLAMED = 5


def limit_buffers(manifest: Manifest, limits: Limits) -> Manifest:
    """Checks the limits, and returns the manifest with the guards that they need."""
    signature, guards = manifest.signature, []
    ranges = {name: signature.ranges.get(name, (0, None)) for name in dimension_names(manifest)}
    amounts = Amounts({name: high or max(low, 1) for name, (low, high) in ranges.items()})
    for scope, limit in limits:
        for amount in (each for each in scopes(manifest, amounts) if each.scope == scope):
            _check(manifest, amount, amounts, limit)
            if any(ranges[name][1] is None for name in names_in(amount.formula) & ranges.keys()):
                guards.append(f"memory_bytes({amount.formula}) <= {limit}")
    if not guards:
        return manifest
    named = tuple(replace(spec, shape=tuple(bytes_of(spec)[1:])) for spec in signature.inputs)
    guarded = replace(signature, inputs=named, guards=(*signature.guards, *guards))
    return replace(manifest, signature=guarded)


def _check(manifest: Manifest, amount: Amount, amounts: Amounts, limit: int) -> None:
    title = f"the memory on the {amount.device} ({amount.scope})"
    if amount.bytes is None:
        raise CompileError(f"{title} depends on the data, so it can have no limit")
    if amount.bytes > limit:
        names = sorted(names_in(amount.formula) & amounts.known.keys())
        sizes = ", ".join(f"{name} = {amounts.known[name]}" for name in names)
        buffers = [x for x in largest_buffers(manifest, amounts) if x.device == amount.device]
        blamed = [each for each in buffers if amount.scope in (Scope.TOTAL, each.scope)]
        where = f" at {sizes}" if sizes else ""
        raise _too_much(f"{title} is {amount.bytes:,} bytes{where}", limit, blamed)


def limit_kernels(artifact: Artifact, limits: Limits) -> None:
    for scope, limit in (each for each in limits if each[0] in KERNEL_SCOPES):
        sizes = sorted(((getattr(x, scope), x) for x in footprints(artifact)), key=lambda x: -x[0])
        if over := [Amount(x.device, scope, str(n), n, x.kernel) for n, x in sizes if n > limit]:
            raise _too_much(f"a kernel's {scope} memory is {over[0].size} bytes", limit, over)


def _too_much(fact: str, limit: int, blamed: Iterable[Amount]) -> CompileError:
    lines = [f"  {x.bytes or 0:>15,}  {x.scope}: {x.name}" for x in list(blamed)[:_BLAMED]]
    return CompileError("\n".join([f"{fact}, and the limit is {limit:,}; the largest are", *lines]))
