"""Finds the first operator whose compiled value differs from eager's, and a small graph that shows
it.

Each trial compiles the graph up to some operator, and returns only the values that later operators
read. So everything before that point is fused and laid out as in the whole program.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright import api
from tilewright.insight.checking.differences import Difference, largest
from tilewright.insight.checking.excerpts import Excerpt, Origin, Whole, copied, is_write
from tilewright_runtime import CompileError, RunError


@dataclass(frozen=True)
class Divergence:
    origin: Origin
    difference: Difference
    excerpt: Excerpt
    arguments: list[torch.Tensor]
    """The values that eager PyTorch computed for the excerpt's inputs."""
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Bisection:
    whole: Whole
    options: Mapping[str, Any]
    """The keyword arguments for `tilewright.compile`."""
    tolerance: float

    def first_divergence(self) -> Divergence | None:
        steps = list(self.whole.steps)
        if not steps or (found := self._up_to(steps[-1])) is None:
            return None
        right, wrong = -1, len(steps) - 1
        while wrong - right > 1:
            middle = (right + wrong) // 2
            try:
                trial = self._up_to(steps[middle])
            except CompileError:  # the cut exposes a value whose type cannot be a result
                del steps[middle]
                wrong -= 1
                continue
            right, wrong, found = (
                (middle, wrong, found) if trial is None else (right, middle, trial)
            )
        return self._smallest(steps[wrong]) or found

    def _up_to(self, last: Node) -> Divergence | None:
        steps = self.whole.steps[: self.whole.steps.index(last) + 1]
        members = set(self.whole.nodes[: self.whole.nodes.index(last) + 1])
        read_later = [
            x for x in steps if x is last or is_write(x) or not members.issuperset(x.users)
        ]
        return self._trial(last, steps, read_later)

    def _smallest(self, last: Node) -> Divergence | None:
        """Tries the operator alone, then with ever more ancestors, until an excerpt diverges."""
        ancestors, seen = [last], {last}
        for node in ancestors:
            fresh = [x for x in node.all_input_nodes if x not in seen and x in self.whole.varying]
            ancestors += fresh
            seen.update(fresh)
        steps = [x for x in ancestors if x in set(self.whole.steps)]
        for doublings in range((len(steps) - 1).bit_length() + 1):
            with suppress(CompileError):
                if found := self._trial(last, steps[: 2**doublings], [last]):
                    return found
        return None

    def _trial(
        self, last: Node, members: Sequence[Node], results: Sequence[Node]
    ) -> Divergence | None:
        excerpt, reference = (self.whole.excerpt(set(members), results) for _ in range(2))
        values = self.whole.values(set(excerpt.inputs))
        arguments = [values[node] for node in excerpt.inputs]
        program = api.compile(
            excerpt.module, arguments, None, excerpt.dynamic_shapes, **self.options
        )
        with torch.no_grad():
            expected = reference.module(*map(copied, arguments))
        try:
            difference = largest(program(*map(copied, arguments)), expected)
        except RunError as error:
            difference = Difference(torch.inf, str(error))
        if difference.error <= self.tolerance:
            return None
        return Divergence(Origin.of(last), difference, excerpt, arguments, self.options)
