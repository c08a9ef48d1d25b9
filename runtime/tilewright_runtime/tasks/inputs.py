"""Default inputs for one call of a program, which make sense to its task."""

from collections.abc import Mapping

import numpy as np

from tilewright_runtime.examples import EXAMPLE_SIZE, for_signature
from tilewright_runtime.format.signature import ENTRY, Signature
from tilewright_runtime.tasks.table import find_task
from tilewright_runtime.tasks.text.model import Model


def default_inputs(
    signature: Signature, task: str | None, attachments: Mapping[str, bytes]
) -> list[np.ndarray]:
    """Returns a random prompt for a model that takes one, and else seeded random values."""
    if (row := find_task(task)) and row.examples == "prompts":
        return Model.of({ENTRY: signature}, attachments).example_arguments(EXAMPLE_SIZE)
    inputs = for_signature(signature)
    for each in inputs:
        if row and each.dtype == np.int64:
            each.fill(0)  # it may number a stream, of which there may be only one
    return inputs
