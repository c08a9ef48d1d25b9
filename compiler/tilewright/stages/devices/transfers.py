"""Brings each operation's tensors to its device."""

from collections.abc import Callable

from tilewright.analysis.affinities import TRANSFER, affinity, boundary, tensor_operands
from tilewright.core import weight_table
from tilewright.core.unit import Unit
from tilewright.mlir import flow, ir, ops, tensors
from tilewright.mlir.structured import as_structured
from tilewright.patterns.vectorizable import is_free
from tilewright.patterns.views import RESHAPES, viewed


def insert_transfers(unit: Unit, device_for: Callable[[ir.Operation], str]) -> None:
    """Transfers each operand to its user's device. Weights, and tensors that are free to compute
    from weights or sizes, are duplicated on both devices instead."""
    mover = _Mover(unit, device_for)
    for entry in unit.entries.values():
        mover.run(entry)
    ops.erase_unused(unit.op)


def _has_arrived(value: ir.Value) -> bool:
    """Whether it is the result of a transfer, or only a reshape of one."""
    return ops.producer(ops.origin(value, *RESHAPES), TRANSFER) is not None


class _Mover:
    """Inserts transfers. All entry points share one, so they agree on each weight's device."""

    def __init__(self, unit: Unit, device_for: Callable[[ir.Operation], str]) -> None:
        self._unit, self._device_for = unit, device_for
        self._weights = weight_table.declarations(unit.op)
        self._holders: dict[ir.Value, str] = {}
        self._copies: dict[tuple[ir.Value, str], ir.Value] = {}
        self._literals: set[ir.Value] = set()
        self._owners: dict[ir.Value | str, str] = {}
        """The device that uses the original of each literal or weight. The other gets a copy."""
        self._weight_copies: dict[str, ir.Operation] = {}

    def run(self, function: ir.Operation) -> None:
        self._holders.update(
            zip(ops.body(function).arguments, boundary(function, "arg"), strict=True)
        )
        *work, end = ops.operations(ops.body(function))
        for op in work:
            if self._is_literal(op):
                self._literals.update(op.results)
            elif op.name == TRANSFER:
                self._review(op)
            elif any(isinstance(x.type, ir.ShapedType) for x in op.results):
                device = self._device_for(op)
                with ops.before(op):
                    ops.substitute(op, {x: self._on(device, x) for x in tensor_operands(op)})
                self._holders.update(dict.fromkeys(op.results, device))
        for at, device in enumerate(boundary(function, "res")):
            with ops.before(end):
                end.operands[at] = self._on(device, end.operands[at])

    def _is_literal(self, op: ir.Operation) -> bool:
        if op.name == "util.global.load":
            return weight_table.loaded_name(op.result) in self._weights
        is_cheap = is_free(as_structured(op)) or viewed(op) is not None
        is_cheap = is_cheap or op.name in ("tensor.empty", "arith.constant", "flow.tensor.clone")
        return is_cheap and all(each in self._literals for each in tensor_operands(op))

    def _review(self, transfer: ir.Operation) -> None:
        """Bypasses a transfer that passes have made redundant, as by removing work between two."""
        source, device = transfer.operands[0], self._device_for(transfer)
        self._holders[transfer.result] = device
        if self._holders.get(source) == device or _has_arrived(source):
            with ops.before(transfer):
                transfer.result.replace_all_uses_with(self._on(device, source))

    def _on(self, device: str, value: ir.Value) -> ir.Value:
        if (value, device) not in self._copies:
            if value in self._literals:
                self._copies[value, device] = self._literal_on(device, value)
            elif self._holders[value] == device:
                return value
            elif _has_arrived(value):
                self._copies[value, device] = self._before_transfer(device, value)
            else:
                sizes = tensors.dynamic_sizes(tensors.shape(value))
                self._copies[value, device] = flow.tensor_transfer(value, sizes, affinity(device))
                self._holders[self._copies[value, device]] = device
        return self._copies[value, device]

    def _before_transfer(self, device: str, value: ir.Value) -> ir.Value:
        """Fetches a transferred value from its source, to avoid a round trip. IREE would fold that
        into a transfer within one device, which it cannot lower."""
        op = value.owner.operation
        source = self._on(device, op.operands[0])
        made = source if op.name == TRANSFER else ops.clone(op, {op.operands[0]: source}).result
        self._holders[made] = device
        return made

    def _literal_on(self, device: str, value: ir.Value) -> ir.Value:
        op = value.owner.operation
        with op.location:
            if name := weight_table.loaded_name(value):
                is_own = self._owners.setdefault(name, device) == device
                return value if is_own else weight_table.load_weight(self._weight_copy(name))
            operands = {each: self._on(device, each) for each in tensor_operands(op)}
            is_own = all(old == new for old, new in operands.items())
            if is_own and self._owners.setdefault(value, device) == device:
                return value
            return ops.clone(op, operands).result

    def _weight_copy(self, name: str) -> ir.Operation:
        if name not in self._weight_copies:
            table, original = self._unit.weights, self._weights[name]
            of = original.attributes["type"].value
            self._weight_copies[name] = table.declare(
                self._unit.op, name, of, table.values(original)
            )
        return self._weight_copies[name]
