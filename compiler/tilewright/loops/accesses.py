"""How the addresses of loads and stores move with a kernel's loops."""

from collections.abc import Hashable, Iterable, Sequence

from tilewright.loops.bodies import SHORT
from tilewright.loops.coordinates import AxisSizes, Coordinate, Loop, size_of
from tilewright.loops.expressions import Store
from tilewright.mlir import ir
from tilewright.mlir.extents import product, shape_of
from tilewright.patterns.views import Dimension


def along(address: Coordinate, loop: Loop, sizes: AxisSizes) -> Dimension:
    """Returns the strides of an address along a loop, ignoring indices that come from data."""
    return Dimension.over((size_of(axis, sizes), address.step(axis)) for axis in loop)


def lane_stride(address: Coordinate, loop: Loop, sizes: AxisSizes) -> int | None:
    """Returns the address's stride along a loop if it is static and uniform, and otherwise None."""
    if any(not index.axes.isdisjoint(loop) for index in address.variables):
        return None
    stride = along(address, loop, sizes).stride
    return stride.static if stride else None


def is_interleaved(stride: int | None) -> bool:
    """Whether whole vectors and shuffles serve this stride better than a gather does."""
    return stride is not None and stride not in (0, 1) and abs(stride) <= SHORT


def field_of(tensor: ir.Value, address: Coordinate, stride: int) -> int | None:
    """Views the tensor as records of `stride` elements, and returns the field that is addressed.

    Returns None if the field can vary, or if the tensor's last record is incomplete.
    """
    moving = [*(step for _, step in address.terms), *(x for x in address.offsets if x.symbols)]
    is_fixed = all(each.factor % stride == 0 for each in (*moving, product(shape_of(tensor))))
    return address.number % abs(stride) if is_fixed else None


def records(stores: Sequence[Store], loop: Loop, sizes: AxisSizes) -> list[list[Store]]:
    """Groups the stores that together fill whole records, as in an array of structures. Each group
    is sorted by address. Any other store is a group by itself."""
    groups: dict[Hashable, list[Store]] = {}
    for store in stores:
        stride, key = lane_stride(store.address, loop, sizes), store
        is_plain = store.gate is None and store.combine is None
        field = field_of(store.tensor, store.address, stride) if stride and is_plain else None
        start = None if field is None else store.address - Coordinate.at(field)
        groups.setdefault((store.tensor, start) if start else key, []).append(store)
    found = []
    for group in groups.values():
        is_whole = len(group) == lane_stride(group[0].address, loop, sizes)
        ordered = sorted(group, key=lambda each: each.address.number)
        found += [ordered] if is_whole else [[each] for each in group]
    return found


def merged(
    axes: Iterable[Hashable], coordinates: Iterable[Coordinate], sizes: AxisSizes
) -> list[Loop]:
    """Coalesces neighbouring axes into one loop wherever every coordinate stays affine in it."""
    loops: list[Loop] = []
    distinct = {each.terms: each for each in coordinates}.values()
    for axis in axes:
        size = size_of(axis, sizes)
        if loops and all(x.step(loops[-1][-1]) == x.step(axis) * size for x in distinct):
            loops[-1] += (axis,)
        else:
            loops.append((axis,))
    return loops
