"""Has a convolution read its image in 16 bits, on a CPU or a GPU that multiplies those as such.

    %wide = linalg.generic ins(%x : tensor<1x9x9x32xf16>) { extf }
    %y = linalg.generic ins(windows(%wide), %w : tensor<8x3x3x32xf16>)

becomes

    %y = linalg.generic ins(windows(%x), %w)

Any other processor would widen each element at every use, and is better off doing so once. No
value changes, and Winograd's form has the first choice, so this is no quantization scheme.
"""

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, ops, tensors
from tilewright.mlir.structured import Operand, as_elementwise, generic, is_tensor, number_of
from tilewright.patterns.contraction import Contraction, build_contraction, contractions
from tilewright.patterns.views import view_again, view_of
from tilewright.targets import Cpu, Gpu
from tilewright.weights.constants import Constants
from tilewright.weights.quantization import quantization_of


def narrow_images(unit: Unit, _options: Options) -> None:
    affinities, constants = Affinities(unit.op), Constants(unit)
    for contraction in contractions(unit.op):
        is_quantized = quantization_of(contraction.rhs.value, constants)
        if is_quantized or not _would_gain(contraction, affinities.processor(contraction.op)):
            continue
        view = view_of(contraction.lhs.value, ())
        element = tensors.element_type(contraction.rhs.value)
        if view.bounds and number_of(view.padding) != 0:
            continue
        with ops.before(contraction.op):
            if (image := _before_widening(view.base, element)) is None:
                continue
            for op in view.chain:
                image = view_again(op, image)
            lhs = Operand(image, contraction.lhs.axes)
            sums = build_contraction(lhs, contraction.rhs, contraction.init.axes, ir.F32Type.get())
            ops.replace(contraction.op, [sums])
    ops.erase_unused(unit.op)


def _would_gain(op: Contraction, processor: Cpu | Gpu) -> bool:
    if not op.is_convolution or op.is_depthwise or not op.is_supported:
        return False
    element = str(tensors.element_type(op.rhs.value))
    if isinstance(processor, Gpu):
        return bool(processor.units_for(element))
    channels = tensors.static_shape(op.lhs.value)[-1] or 1
    native = processor.vectors.microkernel(element)
    return element in ("f16", "bf16") and native is not None and channels % native.steps == 0


def _before_widening(wide: ir.Value, element: ir.Type) -> ir.Value | None:
    """Finds the tensor that `wide` was widened from, and repeats on it any transposes between."""
    op = as_elementwise(ops.producer(wide))
    if op is None or (position := op.moved_input("arith.extf")) is None:
        return None
    source = op.inputs[position]
    if op.moved_input() is not None:
        narrow = _before_widening(source.value, element) if len(op.inputs) == 1 else None
        return narrow and view_again(op.op, narrow)
    if not is_tensor(source.value) or tensors.element_type(source.value) != element:
        return None
    if source.axes == op.init.axes:
        return source.value
    result = Operand(tensors.empty(tensors.shape(wide), element), op.init.axes)
    return generic([source], result, lambda x, _: x)
