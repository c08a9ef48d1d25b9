"""Reads a tiled contraction from the IR that `tile-contractions` and `pack-weights` produce."""

from dataclasses import dataclass, replace

from tilewright.analysis.relayout import Relayout, destination_of, source_of
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.schedule.schedules import is_scheduled
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import Microkernel
from tilewright.weights.panels import QuantizedPanels


@dataclass(frozen=True)
class TiledOperand:
    tiles: ir.Value
    """The packed tensor that the mmt4d reads, before any rounding."""
    source: Relayout | None
    """The tensor that is packed into the tiles, or None if they were packed at compile time."""
    rounding: ir.Operation | None = None

    @property
    def quantized(self) -> QuantizedPanels | None:
        return QuantizedPanels.behind(self.tiles)

    @property
    def value(self) -> ir.Value:
        """The tensor that a kernel reads."""
        if quantized := self.quantized:
            return quantized.words
        return self.tiles if self.source is None else self.source.value

    @property
    def operations(self) -> list[ir.Operation]:
        if self.source is None:
            return [self.tiles.owner.operation] if self.quantized else []
        rounds = [self.rounding] if self.rounding else []
        largest = [
            x.operands[0].owner.operation for op in rounds for x in ops.walk(op, "tensor.extract")
        ]
        return [*rounds, *largest, self.tiles.owner.operation, *self.source.chain]


@dataclass(frozen=True)
class TiledContraction:
    mmt4d: ir.Operation
    lhs: TiledOperand
    rhs: TiledOperand
    unpack: ir.Operation
    result: Relayout

    def word_microkernel(self, unit: VectorUnit) -> Microkernel | None:
        """Returns the microkernel for tiles that pack several K into one word, or else None."""
        if (terms := attributes.get(self.mmt4d, tags.NARROW_TERMS)) is not None:
            return unit.for_bytes(terms)
        return unit.for_pairs() if self.lhs.tiles.type.shape[-1] > 1 else None

    @property
    def operations(self) -> list[ir.Operation]:
        fill = self.mmt4d.operands[2].owner.operation
        operands = [*self.lhs.operations, *self.rhs.operations]
        return [*operands, fill, self.mmt4d, self.unpack, *self.result.chain]


def scheduled_ops(root: ir.Operation) -> list[ir.Operation]:
    """Lists the mmt4d operations that `tile-contractions` made, omitting any from the input IR."""
    return [op for op in ops.walk(root, "linalg.mmt4d", "linalg.batch_mmt4d") if is_scheduled(op)]


def read_contraction(mmt4d: ir.Operation) -> TiledContraction:
    def operand(tiles: ir.Value) -> TiledOperand:
        if (op := ops.producer(tiles)) and tags.ROUNDS in op.attributes:
            return replace(operand(op.operands[0]), rounding=op)
        pack = ops.producer(tiles, "linalg.pack")
        return TiledOperand(tiles, None if pack is None else source_of(pack.operands[0]))

    (unpack,) = ops.users(mmt4d.result)
    lhs, rhs = operand(mmt4d.operands[0]), operand(mmt4d.operands[1])
    return TiledContraction(mmt4d, lhs, rhs, unpack, destination_of(unpack.result))
