"""Has each scheme's writer rewrite the layers that `assign-schemes` gave it.

    %y = linalg.generic ins(%x, %w : tensor<8x64xf32>, tensor<32x64xf32>) {tilewright.scheme}

becomes, under `precision="bf16"`,

    %r = linalg.generic ins(%x) { truncf }
    %y = linalg.generic ins(%r, %w.bf16 : tensor<8x64xbf16>, tensor<32x64xbf16>)

Each file in `writers/` shows the IR of its own scheme.
"""

from tilewright import schemes
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ops
from tilewright.stages.quantize.writers import WRITERS
from tilewright.weights.constants import Constants


def write_schemes(unit: Unit, options: Options) -> None:
    constants, rows = Constants(unit), schemes.recorded(unit.op)
    for scheme in rows:
        found = ((op, constants.assignment(op)) for op in ops.statements(unit.op))
        assigned = [(op, each) for op, each in found if each.get("name") == scheme.name]
        WRITERS[scheme.writer](scheme, unit, options, constants).write(assigned)
        ops.erase_unused(unit.op)
    if rows:
        constants.drop_unused()
