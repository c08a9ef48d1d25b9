"""Stores once what several entry points have each derived from the same weight.

    util.global @w.int8
    util.global @w.int8_2
    func.func @prefill { util.global.load @w.int8 }
    func.func @decode { util.global.load @w.int8_2 }

becomes, if the two have the same values,

    util.global @w.int8
    func.func @prefill { util.global.load @w.int8 }
    func.func @decode { util.global.load @w.int8 }
"""

import hashlib

from tilewright.core import weight_table
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops
from tilewright.weights.constants import Constants


def share_weights(unit: Unit, _options: Options) -> None:
    if len(unit.entries) < 2:
        return
    # The weight with these values that an entry point loads first, and that entry point.
    first: dict[tuple[ir.Type, bytes], tuple[str, str]] = {}
    declared, loads = weight_table.declarations(unit.op), ops.walk(unit.op, "util.global.load")
    digests = {
        name: hashlib.sha256(weight_table.as_bytes(unit.weights.values(op)).data).digest()
        for name, op in declared.items()
    }
    for load, entry in zip(loads, unit.entries_of(loads), strict=True):
        if (name := weight_table.loaded_name(load.result)) in digests:
            shared, owner = first.setdefault((load.result.type, digests[name]), (name, entry))
            if owner != entry:
                load.attributes["global"] = ir.FlatSymbolRefAttr.get(shared)
    Constants(unit).drop_unused()
