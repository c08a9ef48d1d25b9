"""The table of the GPUs' matrix instructions.

Each multiplies 16x16 tiles of f16 or bf16 and accumulates in f32. Each also takes two bytes in the
place of a float, and then accumulates in i32. The lanes of a subgroup share out a tile, and a
lane's share is its *fragment*. `codegen.gpu.matrix` emits the instructions.
"""

from dataclasses import dataclass, replace

SIDE = 16
"""The rows and columns of a tile. NVIDIA needs two or four instructions to cover one."""
CELL_BYTES = 2
"""The bytes of a cell, which is one element of a fragment: a 16-bit float, or two bytes."""
BYTES = ("i8", "ui8")

Offset = tuple[int, int]


@dataclass(frozen=True)
class Fragment:
    """A tile's distribution over lanes. Each set bit of a lane's or element's number adds a step.

    An operand's offsets are (row, k), whichever side it is on. An accumulator's are (row, column).
    """

    lane_steps: tuple[Offset, ...]
    element_steps: tuple[Offset, ...]

    def __post_init__(self) -> None:
        steps = sorted(x for x in (*self.lane_steps, *self.element_steps) if x != (0, 0))
        bits = [1 << at for at in range(SIDE.bit_length() - 1)]
        if steps != [*((0, x) for x in bits), *((x, 0) for x in bits)]:
            raise ValueError(f"the steps must reach each element of the tile once: {self!r}")

    @property
    def elements(self) -> list[Offset]:
        """The offsets in the tile of the elements of lane 0."""
        offsets = [(0, 0)]
        for down, across in self.element_steps:
            offsets += [(row + down, column + across) for row, column in offsets]
        return offsets

    @property
    def run(self) -> int:
        """The number of a lane's consecutive elements that are neighbours in a row."""
        length = 1
        for step in self.element_steps:
            if step != (0, length):
                break
            length *= 2
        return length


@dataclass(frozen=True)
class MatrixUnit:
    name: str
    lhs: Fragment
    rhs: Fragment
    accumulator: Fragment
    types: tuple[str, ...] = ("f16", "bf16", *BYTES)
    """The element types of the left-hand side that the unit can multiply."""
    has_ldmatrix: bool = False
    """Whether one instruction loads a whole tile's fragments, and can transpose the tile."""
    copies_async: bool = False
    """Whether global memory can be copied to shared memory without passing through registers."""
    subgroups: int = 1
    """The number of subgroups that issue an instruction together, each for its own 16 rows.

    Several read their operands straight from shared memory, and do not wait for the result.
    """


def _across(*steps: int) -> tuple[Offset, ...]:
    return tuple((0, step) for step in steps)


def _down(*steps: int) -> tuple[Offset, ...]:
    return tuple((step, 0) for step in steps)


# Four lanes share a row, and a register holds two neighbouring elements.
_NVIDIA_LANES = (*_across(2, 4), *_down(1, 2, 4))
_NVIDIA_ROWS = Fragment(_NVIDIA_LANES, ((0, 1), (8, 0), (0, 8)))
_NVIDIA_COLUMNS = Fragment(_NVIDIA_LANES, ((0, 1), (0, 8), (8, 0)))

# AMD's instructions leave a lane with part of a column. With the operands exchanged, which is how
# we issue them, it is part of a row.
_AMD_LANES = _down(1, 2, 4, 8)
_CDNA = Fragment((*_AMD_LANES, *_across(4, 8)), _across(1, 2))
_RDNA3_OPERAND = Fragment((*_AMD_LANES, (0, 0)), _across(1, 2, 4, 8))
_RDNA3_RESULT = Fragment((*_AMD_LANES, (0, 1)), _across(2, 4, 8))
_RDNA4 = Fragment((*_AMD_LANES, (0, 8)), _across(1, 2, 4))

MMA_K8 = MatrixUnit(
    "mma.sync.m16n8k8",
    _NVIDIA_ROWS,
    _NVIDIA_COLUMNS,
    _NVIDIA_ROWS,
    ("f16", *BYTES),
    has_ldmatrix=True,
)
MMA = replace(MMA_K8, name="mma.sync.m16n8k16", types=("f16", "bf16", *BYTES), copies_async=True)
WGMMA = replace(MMA, name="wgmma", subgroups=4)
MFMA = MatrixUnit("mfma", _CDNA, _CDNA, _CDNA, ("f16", "bf16", "i8"))
MFMA_CDNA2 = replace(MFMA, name="mfma.cdna2")
WMMA_RDNA3 = MatrixUnit("wmma.rdna3", _RDNA3_OPERAND, _RDNA3_OPERAND, _RDNA3_RESULT)
WMMA_RDNA4 = MatrixUnit("wmma.rdna4", _RDNA4, _RDNA4, _RDNA4)

MATRIX_UNITS = {
    unit.name: unit for unit in (MMA_K8, MMA, WGMMA, MFMA_CDNA2, MFMA, WMMA_RDNA3, WMMA_RDNA4)
}
