"""Infers which device each operation runs on, at any stage.

Passes drop attributes as they rebuild operations, so devices are inferred from the flow of data.
Arguments, results and transfers name their devices. Any other operation runs where its operands
are, or, if it depends on no argument, where it is first used.
"""

from __future__ import annotations

from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.structured import is_tensor
from tilewright.targets import Cpu, Gpu, Targets
from tilewright_runtime.format.manifest import CPU, GPU

TRANSFER = "flow.tensor.transfer"
AFFINITY, BOUNDARY_AFFINITY = "stream.affinity", "iree.abi.affinity"


# The attributes that name the device of a transfer, of an import, and of any other operation.
_NAMING = ("target", "affinity", AFFINITY)

# IREE's Python runtime finds two devices only if the GPU's symbol sorts first.
SYMBOLS = {GPU: "accelerator", CPU: "cpu"}


def affinity(device: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#hal.device.affinity<@{SYMBOLS[device]}>")


def device_of(attribute: ir.Attribute) -> str:
    return GPU if attribute == affinity(GPU) else CPU


def boundary(function: ir.Operation, side: str) -> list[str]:
    """Lists the devices of the arguments (`side="arg"`) or results (`"res"`) of a split program."""
    settings = function.attributes.get(f"{side}_attrs") or []
    return [device_of(each[BOUNDARY_AFFINITY]) for each in settings if BOUNDARY_AFFINITY in each]


def tensor_operands(op: ir.Operation) -> list[ir.Value]:
    return [each for each in ops.all_operands(op) if is_tensor(each)]


class Affinities:
    """The device of each operation. It does not know operations that are created later."""

    def __init__(self, module: ir.Operation) -> None:
        self.targets = Targets.of(module)
        self.is_split = bool(self.targets.host and self.targets.gpu)
        self.default = GPU if self.targets.gpu else CPU
        self._devices: dict[ir.Operation | ir.Value, str] = {}
        for op in ops.operations(ops.body(module)) if self.is_split else []:
            if op.name.endswith(".func"):
                self._follow(op)

    def device(self, op: ir.Operation) -> str:
        if not self.is_split:
            return self.default
        return self._devices.get(_key(ops.statement_of(op)), self.default)

    def processor(self, op: ir.Operation) -> Cpu | Gpu:
        return self.targets.processor(self.device(op))

    def cpus(self, op: ir.Operation) -> list[Cpu]:
        """Returns the operation's CPU and its fallbacks, or an empty list if it runs on a GPU."""
        return [each.cpu for each in self.targets.cpus] if self.device(op) == CPU else []

    def _follow(self, function: ir.Operation) -> None:
        body, known = ops.body(function), dict[ir.Operation | ir.Value, str]()
        known.update(zip(body.arguments, boundary(function, "arg"), strict=False))
        *work, end = ops.operations(body)
        operands = {op: [ops.producer(x) or x for x in tensor_operands(op)] for op in work}
        for op in work:
            if name := next((x for x in _NAMING if x in op.attributes), None):
                known[op] = device_of(op.attributes[name])
            elif found := [known[x] for x in operands[op] if x in known]:
                known[op] = found[0]
        anchored = set(known)
        for value, device in zip(end.operands, boundary(function, "res"), strict=False):
            known.setdefault(ops.producer(value) or value, device)
        for op in reversed(work):
            if op in known:
                device = other(known[op]) if op.name == TRANSFER else known[op]
                known.update((x, device) for x in operands[op] if x not in anchored)
        self._devices.update((_key(op), known[op]) for op in work if op in known)


def _key(op: ir.Operation) -> ir.Operation | ir.Value:
    """Identifies an operation by its result, since its own hash changes with its operands."""
    return next(iter(op.results), op)


def record_devices(module: ir.Operation) -> None:
    """Tags each dispatch and import with its device, so that `link` need not infer them again."""
    affinities = Affinities(module)
    for op in ops.walk(module, "flow.dispatch", "hal.tensor.import"):
        attributes.put(op, tags.DEVICE, affinities.device(op))
    # IREE would run these on the default device if they read no tensor.
    for op in ops.walk(module, "flow.dispatch", "flow.tensor.splat") if affinities.is_split else []:
        op.attributes[AFFINITY] = affinity(affinities.device(op))


def recorded_device(op: ir.Operation) -> str:
    return attributes.get(op, tags.DEVICE)


def other(device: str) -> str:
    return CPU if device == GPU else GPU
