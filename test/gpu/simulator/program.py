"""The host's side of a program: sizes, weights and launches."""

import numpy as np
import torch

from simulator.interpreter import Interpreter, dtype_of
from simulator.workgroup import Workgroup
from tilewright import pipeline
from tilewright.core import weight_table
from tilewright.core.options import Options
from tilewright.frontend.sources import import_model
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.targets import Targets
from tilewright_runtime import dtypes, tensors
from tilewright_runtime.format import trees


def simulate(model, args, dynamic_shapes=None, **options):
    """Like `tw.compile`, for a model that needs no kernel of IREE's. Any state starts at zero."""
    settings = Options(**options)
    with pipeline.compilation(settings):
        unit = import_model(model, args, {}, dynamic_shapes)
        pipeline.run_stages(unit, settings)
        return Simulated(unit)


class Tensor:
    def __init__(self, array):
        self.array = np.ascontiguousarray(array)

    @property
    def bytes(self):
        return self.array.reshape(-1).view(np.uint8)


class Simulated(Interpreter):
    def __init__(self, unit):
        super().__init__(1)
        self._unit, self._symbols = unit, ir.SymbolTable(unit.op)
        self._gpu, self._context = Targets.of(unit.op).gpu, unit.op.context
        self._signature = unit.signatures["main"]
        self.state = [Tensor(np.zeros(x.shape, x.dtype.numpy)) for x in self._signature.state]
        self.conflicts = {}
        """The worst count of cycles for each kind of access to a matrix kernel's shared memory."""
        self.schedules = [
            attributes.get(ops.launched(op, self._symbols), tags.DESCRIPTION)["schedule"]
            for op in ops.walk(unit.op, "flow.dispatch")
        ]

    def __call__(self, *args):
        arrays = [tensors.checked_array(x, dtypes.find_dtype(x.dtype)) for x in args]
        with self._context, np.errstate(all="ignore"):
            results = self.run(
                ops.body(self._unit.entries["main"]), [*map(Tensor, arrays), *self.state]
            )
        self.state = results[len(results) - len(self.state) :]
        outputs = (torch.clone(tensors.as_torch(each.array)) for each in results)
        return trees.unflatten(self._signature.result, outputs)

    def util_global_load(self, op):
        declaration = weight_table.declarations(self._unit.op)[weight_table.loaded_name(op.result)]
        return lambda: Tensor(self._unit.weights.values(declaration))

    def tensor_dim(self, _op):
        return lambda tensor, axis: np.array([tensor.array.shape[axis[0]]])

    def tensor_expand_shape(self, op):
        return lambda tensor, *sizes: Tensor(tensor.array.reshape(_shape(op.result, iter(sizes))))

    def tensor_collapse_shape(self, op):
        shape = op.result.type.shape
        return lambda tensor: Tensor(tensor.array.reshape([max(size, -1) for size in shape]))

    def tensor_extract(self, _op):
        return lambda tensor, *place: tensor.array[place].reshape(1)

    def cf_assert(self, op):
        def run(holds):
            assert holds.all(), attributes.get(op, "msg")

        return run

    def flow_dispatch(self, op):
        executable, view = ops.launched(op, self._symbols), op.opview
        (export,), (function,) = (
            ops.walk(executable, x) for x in ("hal.executable.export", "func.func")
        )
        group = Workgroup(function, self._gpu, self.conflicts)
        ends = np.cumsum([len(view.workload), len(view.arguments), len(view.argument_dims)])
        tied = ops.tied_operands(op)

        def run(*operands):
            workload, arguments, sizes = (
                operands[: ends[0]],
                operands[slice(*ends[:2])],
                iter(operands[ends[2] :]),
            )
            results = [Tensor(np.empty(_shape(x, sizes), dtype_of(x.type))) for x in op.results]
            for each in results:
                each.bytes[:] = 0xFF
            counts = self.run(export.regions[0].blocks[0], [None, *workload])
            fresh = [each for each, at in zip(results, tied, strict=True) if at < 0]
            buffers = [x.bytes for x in (*arguments, *fresh) if isinstance(x, Tensor)]
            constants = [x[0] for x in arguments if not isinstance(x, Tensor)]
            group.launch([each[0] for each in counts], constants, buffers)
            return [x if at < 0 else arguments[at] for x, at in zip(results, tied, strict=True)]

        return run


def _shape(value, sizes):
    return [next(sizes)[0] if ir.ShapedType.is_dynamic_size(x) else x for x in value.type.shape]
