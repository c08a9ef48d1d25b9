"""Leaves a contraction to the loop scheduler if a register tile would be mostly empty or overhead.

    %y = linalg.generic ins(%points : tensor<100000x3xf32>, %rotation : tensor<3x3xf32>)

gains the attribute `tilewright.thin`. It is then a reduction like any other, which fuses with its
neighbours, and whose vectors can run along the rows. That serves products with a tiny matrix,
convolutions with few features, and those with few channels, as in a network's first layer.
"""

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ops, tags, tensors
from tilewright.mlir.structured import Operand, rebuild
from tilewright.patterns.contraction import Contraction, contractions
from tilewright.schedule.roles import extent
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu
from tilewright.weights.constants import Constants
from tilewright.weights.quantization import quantization_of

# With fewer rows than this, either kernel takes well under a microsecond.
_MANY_ROWS = 256
# The elements of a tiny matrix, whose products are all unrolled.
_TINY = 32
# A convolution with so few features fills at most a quarter of a panel.
_FEW_FEATURES = PANEL // 4
# With a K up to this, a tile's table of taps and its epilogue take longer than its multiply-adds.
_SHALLOW = 32


def keep_thin_contractions(unit: Unit, _options: Options) -> None:
    affinities, constants = Affinities(unit.op), Constants(unit)
    for each in contractions(unit.op):
        is_taken = any(name in each.op.attributes for name in (tags.ATTENTION, tags.DECLINED))
        if is_taken or each.is_depthwise:
            continue
        operands = each.lhs, each.rhs, each.init
        is_single = all(str(tensors.element_type(x.value)) == "f32" for x in operands)
        is_plain = each.is_in_doubles or (is_single and not each.obstacle())
        if not is_plain or any(quantization_of(x.value, constants) for x in operands[:2]):
            continue
        if isinstance(affinities.processor(each.op), Cpu) and _is_thin(each):
            with ops.before(each.op):
                result = rebuild(each.op, [each.lhs, _filters(each, constants)], each.init)
            attributes.put(result.owner, tags.THIN, True)
            ops.replace(each.op, [result])
    constants.drop_unused()


def _is_thin(op: Contraction) -> bool:
    summed = [loop for loop in op.lhs.moving if loop not in op.init.axes]
    rows = extent(op.lhs, [x for x in op.lhs.moving if x not in op.rhs.axes])
    columns = extent(op.rhs, [x for x in op.rhs.moving if x not in op.lhs.axes])
    if not (depth := extent(op.lhs, summed)):
        return False
    if op.is_convolution:
        is_thin = columns and (columns <= _FEW_FEATURES or depth <= _SHALLOW)
        return bool(is_thin) and (rows or _MANY_ROWS) >= _MANY_ROWS
    side, results = min(filter(None, (rows, columns)), default=0), extent(op.init, op.init.moving)
    is_tiny = side > 0 and max(depth, side) < PANEL and depth * side <= _TINY
    return is_tiny and (results is None or results >= _MANY_ROWS * side)


def _filters(op: Contraction, constants: Constants) -> Operand:
    """Stores constant filters so that the axis along which vectors will run is innermost."""
    if not op.is_convolution or op.rhs.value not in constants:
        return op.rhs
    features = [loop for loop in op.rhs.moving if loop not in op.lhs.axes]
    summed = [loop for loop in op.lhs.moving if loop in op.rhs.axes and loop not in op.init.axes]
    groups = [loop for loop in op.rhs.moving if loop not in (*features, *summed)]
    is_wide = (extent(op.rhs, features) or 0) > _FEW_FEATURES
    axes = (*groups, *summed, *features) if is_wide else (*groups, *features, *summed)
    values, element = constants.arranged(op.rhs, axes), tensors.element_type(op.rhs.value)
    return Operand(constants.load(f"{constants.name(op.rhs.value)}.t", values, element), axes)
