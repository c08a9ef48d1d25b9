"""The integer format that `assign-schemes` has given a weight, as the stage tiling reads it."""

from dataclasses import dataclass

from tilewright.mlir import ir
from tilewright.weights.constants import Constants
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Quantization:
    bits: int
    is_sensitive: bool = False
    """Whether the other operand should have 16 bits, where the CPU multiplies those well."""

    @property
    def int_format(self) -> IntegerFormat:
        return IntegerFormat(self.bits)


def quantization_of(value: ir.Value, constants: Constants) -> Quantization | None:
    fields = constants.assignment(constants.declaration(value)) if value in constants else {}
    return Quantization(fields["bits"], fields["is_sensitive"]) if "bits" in fields else None
