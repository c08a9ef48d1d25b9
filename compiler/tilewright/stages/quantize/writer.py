"""What the two passes of this stage ask of the code behind a scheme."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, tensors
from tilewright.schemes import Scheme
from tilewright.stages.quantize.layers import Layer
from tilewright.targets import Targets
from tilewright.weights.constants import Constants
from tilewright.weights.uses import Uses, float_weights

Assigned = Sequence[tuple[ir.Operation, dict[str, Any]]]
"""The operations that have a scheme, in program order, each with its parameters."""


class Choice(NamedTuple):
    op: ir.Operation
    """A layer's contraction, or the declaration of a weight if the scheme only stores that."""
    parameters: dict[str, Any] | None
    """The numbers, strings, lists and arrays that `write` needs, or None to decline the layer."""
    summary: str | None = None
    """The layer's type in the manifest."""
    error: float | None = None


@dataclass
class Writer:
    scheme: Scheme
    unit: Unit
    options: Options
    constants: Constants
    taken: set[ir.Value] = field(default_factory=set)
    """The results of the layers that earlier rows will rewrite, weight and all."""

    @property
    def targets(self) -> Targets:
        return Targets.of(self.unit.op)

    def slow_targets(self) -> list[str]:
        """Names the targets that multiply the scheme's type no faster than f32."""
        return []

    def choose(self, layers: Sequence[Layer]) -> Iterator[Choice]:
        """Decides which of the offered layers take the scheme, and how. It changes no IR."""
        raise NotImplementedError

    def write(self, assigned: Assigned) -> None:
        """Rewrites the IR. By default the assignment stays on its weight, for the stage tiling."""

    def own_weights(
        self, layers: Sequence[Layer]
    ) -> Iterator[tuple[Uses, list[Layer], np.ndarray]]:
        """Finds the finite weights that only these layers and lookups read, so that a quantized
        form can replace them. Each comes with its layers, and as a matrix of features by K."""
        offered = {(x.op.result, x.position): x for x in layers if x.packs_weight}
        for uses in float_weights(self.unit.op, self.constants).values():
            reads = [(op.result, at) for op, at in uses.contractions if op.result not in self.taken]
            readers, weight = [offered[x] for x in reads if x in offered], uses.value
            is_kept = uses.has_others or any(map(self.options.excludes, uses.lookups))
            if is_kept or len(readers) < len(reads) or tensors.is_float8(weight.type.element_type):
                continue
            if readers:
                values, depth = readers[0].values(None), readers[0].size(readers[0].summed)
            elif uses.lookups and weight.type.rank > 1:
                values, depth = self.constants.values(weight), weight.type.shape[-1]
            else:
                continue
            if np.isfinite(values).all():
                yield uses, readers, values.reshape(-1, depth or 1)
