"""Replaces a Fourier transform on a GPU by a pass over memory for each factor of its length.

    %y = linalg.generic {tilewright.fourier} outs(tensor<2x100x64xf32>) { a sum of 64 terms }

becomes

    %half = linalg.generic outs(tensor<2x100x64xf32>) { a sum of 8 terms of %x }
    %y = linalg.generic outs(tensor<2x100x64xf32>) { a sum of 8 terms of %half }
"""

from tilewright.analysis.affinities import Affinities
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ops, tensors
from tilewright.patterns.fourier import as_fourier, in_stages


def expand_transforms(unit: Unit, _options: Options) -> None:
    affinities = Affinities(unit.op)
    for each in filter(None, map(as_fourier, ops.walk(unit.op, "linalg.generic"))):
        if not affinities.cpus(each.op):
            with ops.before(each.op):
                shape = tensors.static_shape(each.op.result)
                ops.replace(each.op, [tensors.cast(in_stages(each), shape)])
