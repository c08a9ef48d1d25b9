"""Reads what a call will allocate off IREE's own schedule, once that has laid out the buffers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilewright.analysis.affinities import SYMBOLS, device_of
from tilewright.analysis.costs.formula import ZERO, Formula, of_factors, product, total
from tilewright.analysis.costs.sizes import Sizes
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.locations import module_path
from tilewright.mlir.structured import is_tensor
from tilewright_runtime.backends.iree.memory_kinds import STAGING
from tilewright_runtime.format.costs import Intermediate, MemoryPlan, Scope, bytes_of
from tilewright_runtime.format.manifest import CPU, GPU, Manifest

SCHEDULED = "iree-stream-verify-lowering-to-cmd"
"""The pass after which IREE's schedule is read."""

_ALLOCATIONS = ("stream.resource.alloca", "stream.resource.alloc", "hal.allocator.allocate")
_HANDED_ON = ("stream.resource.subview", "stream.tensor.export", "stream.tensor.import")
_VIEWS = (
    *(f"flow.tensor.{x}" for x in ("reshape", "bitcast", "slice")),
    "util.optimization_barrier",
)


def number_dispatches(dispatches: Sequence[ir.Operation]) -> None:
    """Writes each dispatch's position in the manifest into its location.

    IREE launches the dispatches in its own order, and keeps nothing but their locations.
    """
    for number, op in enumerate(dispatches):
        op.location = ir.Location.name(f"#{number}", op.location)


def dispatch_number(dispatch: ir.Operation) -> int | None:
    path = module_path(dispatch.location)
    return int(path[1:]) if path.startswith("#") else None


def list_intermediates(dispatches: Sequence[ir.Operation], sizes: Sizes) -> list[Intermediate]:
    """Lists the results of dispatches that only other dispatches read."""
    found = []
    for number, op in enumerate(dispatches):
        dynamic = map(sizes.of_index, op.opview.result_dims)
        for result, tied in zip(op.results, ops.tied_operands(op), strict=True):
            shape = [
                Formula.of(n) if n is not None else next(dynamic)
                for n in tensors.static_shape(result)
            ]
            readers = list(_readers(result))
            if tied < 0 and not any(each.name == "hal.tensor.export" for each in readers):
                size = product([Formula.of(tensors.byte_width(result.type.element_type)), *shape])
                numbers = {dispatch_number(x) or 0 for x in readers if x.name == "flow.dispatch"}
                found.append(Intermediate(str(size), number, sorted(numbers)))
    return found


def plan_memory(
    scheduled: ir.Operation, manifest: Manifest, intermediates: Sequence[Intermediate]
) -> MemoryPlan:
    signature, entry = manifest.signature, ir.SymbolTable(scheduled)[manifest.entry].operation
    sizes = Sizes(entry, signature)
    parts: dict[tuple[str, Scope], list[Formula]] = defaultdict(list)
    for initializer in ops.walk(scheduled, "util.initializer"):
        for op in ops.walk(initializer, *_ALLOCATIONS):
            if _lifetime(op) == "constant":
                parts[_device(op, manifest), Scope.WEIGHTS].append(_length(op, sizes))
    for at, spec in enumerate([*signature.inputs, *signature.state]):
        scope = Scope.ARGUMENTS if at < len(signature.inputs) else Scope.STATE
        parts[manifest.device_of_operand(at), scope].append(of_factors(bytes_of(spec)))
    alive: dict[ir.Value, tuple[str, Formula]] = {}
    peaks: dict[str, list[Formula]] = defaultdict(list)
    for op in ops.walk(entry, *_ALLOCATIONS, "stream.resource.dealloca"):
        if op.name not in _ALLOCATIONS:
            alive.pop(op.operands[0], None)
            continue
        device, length = _device(op, manifest), _length(op, sizes)
        if _lifetime(op) not in ("transient", "staging") and _is_returned(op.results[0]):
            parts[device, Scope.RESULTS].append(length)
        else:
            alive[op.results[0]] = device, length + length if _is_carried(op) else length
            peaks[device].append(total(size for owner, size in alive.values() if owner == device))
    for at in manifest.borrowed:
        if manifest.device_of_result(at) == CPU:
            parts[CPU, Scope.RESULTS].append(of_factors(bytes_of(signature.results[at])))
    for device, candidates in peaks.items():
        parts[device, Scope.TRANSIENT].append(sizes.most(ZERO, *candidates))
    for device in manifest.devices:
        parts[device, Scope.TOTAL] = [x for scope in Scope for x in parts[device, scope]]
    launches = map(dispatch_number, ops.walk(entry, "stream.cmd.dispatch"))
    return MemoryPlan(
        {x: {scope: str(total(parts[x, scope])) for scope in Scope} for x in manifest.devices},
        list(intermediates),
        [each for each in launches if each is not None],
    )


def copied_state(scheduled: ir.Operation, manifest: Manifest) -> list[int]:
    """Lists the parts of the state that could be written in place, but that IREE copies."""
    if not (signature := manifest.signature).in_place:
        return []
    entry = ir.SymbolTable(scheduled)[manifest.entry].operation
    (end,) = ops.walk(entry, "util.return")
    old = list(ops.body(entry).arguments)[len(signature.inputs) :]
    new = list(end.operands)[-len(signature.state) :]
    return [at for at in signature.in_place if _source(new[at]) != old[at]]


def _source(buffer: ir.Value) -> ir.Value:
    while op := ops.producer(buffer, "stream.timepoint.await", *_HANDED_ON):
        buffer = op.operands[buffer.result_number]
    return buffer


def _readers(tensor: ir.Value) -> Iterator[ir.Operation]:
    """Yields the users of a tensor's memory, also through views and after updates in place."""
    pending = [tensor]
    while pending:
        for op in ops.users(value := pending.pop()):
            yield op
            if op.name in _VIEWS or (op.name == "flow.tensor.update" and op.operands[0] == value):
                pending += filter(is_tensor, op.results)
            elif op.name == "flow.dispatch":
                tied = zip(op.results, ops.tied_operands(op), strict=True)
                pending += [x for x, at in tied if at >= 0 and op.opview.arguments[at] == value]


def _lifetime(allocation: ir.Operation) -> str:
    """Returns a resource's lifetime, such as `transient` for `!stream.resource<transient>`."""
    return str(allocation.results[0].type).partition("<")[2].rstrip(">")


def _length(allocation: ir.Operation, sizes: Sizes) -> Formula:
    (length,) = (x for x in allocation.operands if isinstance(x.type, ir.IndexType))
    return sizes.of_index(length)


def _device(allocation: ir.Operation, manifest: Manifest) -> str:
    if len(manifest.devices) == 1:
        return manifest.devices[0]
    if allocation.name.startswith("stream."):
        return device_of(allocation.attributes["affinity"])
    allocator, _, memory_type, *_ = allocation.operands
    load = ops.origin(allocator, "hal.device.allocator").owner
    is_staging = attributes.get(memory_type.owner, "value") == STAGING[0]
    return GPU if attributes.get(load, "global") == SYMBOLS[GPU] and not is_staging else CPU


def _is_carried(allocation: ir.Operation) -> bool:
    """Tells whether a loop's next round gets the buffer, and reads it while it fills another."""
    blocks = list(allocation.block.region.blocks)
    jumps = [op for op in ops.users(allocation.results[0]) if op.name == "cf.br"]
    return any(blocks.index(op.successors[0]) <= blocks.index(op.block) for op in jumps)


def _is_returned(buffer: ir.Value) -> bool:
    for use in buffer.uses:
        user = use.owner.operation
        if user.name == "stream.timepoint.await":
            if _is_returned(user.results[use.operand_number]):
                return True
        elif user.name in ("util.return", "cf.br") or (
            user.name in _HANDED_ON and _is_returned(user.result)
        ):
            return True
    return False
