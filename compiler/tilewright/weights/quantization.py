"""The mark on a weight that is to be quantized."""

from dataclasses import asdict, dataclass

from tilewright.mlir import attributes, ir, tags
from tilewright.weights.constants import Constants
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Quantization:
    bits: int
    is_sensitive: bool = False
    """Whether the other operand should have 16 bits, where the CPU multiplies those well."""
    observed: int | None = None
    """The position of that operand's statistics in the unit's, if it was calibrated."""

    @property
    def int_format(self) -> IntegerFormat:
        return IntegerFormat(self.bits)

    def record(self, weight: ir.Value, constants: Constants) -> None:
        attributes.put(constants.declaration(weight), tags.QUANTIZED, asdict(self))


def quantization_of(value: ir.Value, constants: Constants) -> Quantization | None:
    marked = value in constants and attributes.get(constants.declaration(value), tags.QUANTIZED)
    return Quantization(**marked) if marked else None
