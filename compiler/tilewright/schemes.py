"""The table of quantization schemes.

A row says which option asks for a scheme, and what the rest of the compiler must know about it. Its
writer, in `stages/quantize/writers/`, chooses the layers that take it and rewrites them.
"""

from dataclasses import dataclass

from tilewright.mlir import attributes, ir, tags


@dataclass(frozen=True)
class Scheme:
    option: str
    """The option that asks for it, `precision` or `weights`, or `model` if the model itself is
    quantized, in which case `exclude` does not apply."""
    value: str
    writer: str
    """A key of `WRITERS`."""
    bits: int | None = None
    """The width of the stored integers, for a writer that serves several."""
    leaves_floats: bool = False
    """Whether its layers still multiply floats, so that a later row may quantize their weights."""
    keeps_matmuls: bool = False
    """Whether rows of `precision` leave matmuls to it, since their own weights would be larger."""
    needs_constants: bool = False
    """Whether a layer needs a constant weight. If so, `torch.compile` freezes the parameters."""
    calibrates: str | None = None
    """What it fits to calibration examples: the `weights` alone, or the `activations` too."""
    rounds_attention: bool = False
    """Whether attention may multiply in bf16, which adds little error and needs no scales."""
    allows_winograd: bool = False
    """Whether convolutions that stay in f32 may take Winograd's form, whose filters are larger."""
    kernel_tolerance: float = 0
    """How far two schedules of one kernel may differ, where a kernel rounds its own result."""

    @property
    def name(self) -> str:
        return f"{self.option}={self.value}"


SCHEMES = (
    Scheme("model", "int8", "prequantized", allows_winograd=True),
    Scheme(
        "precision", "bf16", "bf16", leaves_floats=True, rounds_attention=True,
        kernel_tolerance=2**-6,
    ),
    Scheme(
        "precision", "int8", "int8", needs_constants=True, calibrates="activations",
        rounds_attention=True, allows_winograd=True,
    ),
    Scheme("weights", "int8", "groups", bits=8, calibrates="weights"),
    Scheme("weights", "int4", "groups", bits=4, calibrates="weights", keeps_matmuls=True),
    Scheme("weights", "fp8", "float8", keeps_matmuls=True),
)  # fmt: skip
"""The rows, in the order in which they are offered each layer."""


def values_of(option: str) -> list[str]:
    return [each.value for each in SCHEMES if each.option == option]


def requested(precision: object, weights: object = None, is_model: bool = False) -> list[Scheme]:
    """Returns the rows that the options ask for, and with `is_model` those of quantized models."""
    asked = ("precision", precision), ("weights", weights)
    return [
        x for x in SCHEMES if (x.option, x.value) in asked or (is_model and x.option == "model")
    ]


def recorded(module: ir.Operation) -> list[Scheme]:
    """Returns the rows that `assign-schemes` has offered the module's layers to."""
    return [x for x in SCHEMES if x.name in (attributes.get(module, tags.SCHEMES) or ())]
