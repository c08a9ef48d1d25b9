"""Packs constant weights, so that no call has to, as integers where a scheme asks for those.

    %w = util.global.load @w : tensor<8640x3200xf16>
    %rhs = linalg.pack %w inner_tiles = [16, 1]

becomes

    %rhs = util.global.load @w.packed : tensor<540x3200x16x1xf16>

A lookup in the same weight, such as a tied embedding, then reads the panels too.
"""

from collections.abc import Sequence

from tilewright.analysis.layers import describe_layer, record_layers
from tilewright.analysis.relayout import source_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.core.weight_table import loaded_name
from tilewright.mlir import ir, ops
from tilewright.schedule.schedules import PANEL, is_scheduled
from tilewright.weights.constants import Constants
from tilewright.weights.integer_formats import GROUP
from tilewright.weights.panels import Groups, Panels, QuantizedPanels, matrix_indices
from tilewright.weights.quantization import quantization_of
from tilewright.weights.uses import float_weights, redirect
from tilewright_runtime.format.manifest import LayerInfo


def pack_weights(unit: Unit, _options: Options) -> None:
    constants = Constants(unit)
    packed: dict[object, Panels | QuantizedPanels] = {}
    packed_as: dict[str | None, tuple[Panels | QuantizedPanels, Groups]] = {}
    described: list[LayerInfo] = []
    for pack in ops.walk(unit.op, "linalg.pack"):
        source = source_of(pack.operands[0])
        contractions = [user for user in ops.users(pack.result) if is_scheduled(user)]
        if source.value not in constants or not contractions:
            continue
        weight, groups, of = source.value, source.groups, pack.result.type
        is_rhs = contractions[0].operands[1] == pack.result
        chosen = quantization_of(weight, constants) if is_rhs else None
        key = constants.name(weight), weight.type, str(groups), of, is_rhs
        with ops.before(pack):
            if key not in packed and chosen:
                fields = constants.assignment(constants.declaration(weight))
                fitted = (fields["words"], fields["scales"]) if "words" in fields else None
                packed[key] = QuantizedPanels.make(
                    constants, weight, groups, PANEL, chosen.int_format, fitted
                )
                kind = f"int{chosen.bits} weights, a scale for each {GROUP}"
                described.append(describe_layer(pack, kind, fields.get("error")))
            elif key not in packed:
                packed[key] = Panels.make(constants, weight, groups, of)
            packed_as[loaded_name(weight)] = packed[key], groups
            ops.replace(pack, [packed[key].near(pack).tiles(of)])
    for name, uses in float_weights(unit.op, constants).items():
        chosen = quantization_of(uses.value, constants)
        if chosen and uses.lookups and name not in packed_as:
            *rows, features = range(uses.value.type.rank)
            groups = [rows, [features]]
            with ops.before(uses.value.owner.operation):
                made = QuantizedPanels.make(constants, uses.value, groups, PANEL, chosen.int_format)
            packed_as[name] = made, groups
        if name in packed_as:
            _read_from(uses.lookups, *packed_as[name])
    record_layers(unit.op, described)
    constants.drop_unused()


def _read_from(
    lookups: Sequence[ir.Operation], panels: Panels | QuantizedPanels, groups: Groups
) -> None:
    """Redirects lookups to panels. Those of one statement share a load, and so a binding."""
    loaded = {each: panels.near(each) for each in dict.fromkeys(map(ops.statement_of, lookups))}

    def read_from_panels(lookup: ir.Operation) -> None:
        near, shape = loaded[ops.statement_of(lookup)], lookup.operands[0].type.shape
        redirect(lookup, lambda indices: near.element(*matrix_indices(indices, shape, groups)))

    for lookup in lookups:
        read_from_panels(lookup)
