"""The code behind the rows of `schemes.py`, by the name that a row gives as its `writer`."""

from tilewright.stages.quantize.writer import Writer
from tilewright.stages.quantize.writers import bf16, float8, groups, int8, prequantized

WRITERS: dict[str, type[Writer]] = {
    "bf16": bf16.Bf16,
    "float8": float8.Float8,
    "groups": groups.Groups,
    "int8": int8.Int8,
    "prequantized": prequantized.Prequantized,
}
