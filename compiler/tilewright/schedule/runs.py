"""The runs of a convolution's windows: the steps of K that lie side by side in the image."""

from collections.abc import Sequence

from tilewright.mlir.extents import product
from tilewright.patterns.views import View

# A run that the padding cuts is copied. That pays for the rows of a window over a few planes,
# where a table would otherwise need an address for each element.
LONGEST_CUT_RUN, MOST_CUT_RUNS = 16, 64


def run_length(view: View, axes: Sequence[int]) -> int:
    """Counts a tap's contiguous elements, which lie along the last of K's `axes`, or returns 1."""
    if not axes or not view.is_dense(axes[-1]):
        return 1
    *taps, last = axes
    length = view.address.axes[last].extent.factor
    cutting = [each for each, _ in view.bounds if not each.axes[last].is_constant]
    count = product(view.address.axes[axis].extent for axis in taps).factor
    is_cheap = length <= LONGEST_CUT_RUN and count <= MOST_CUT_RUNS
    cuts_alike = all(each.axes[axis].is_constant for each in cutting for axis in taps)
    return length if not cutting or (is_cheap and cuts_alike) else 1
