"""Rows that a workgroup packs once, for all of K, and the tiles of a single such row."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix, Run, runs
from tilewright.codegen.cpu.integer_tiles import store_group
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.problem import Problem
from tilewright.codegen.cpu.tiles import Tile
from tilewright.mlir import arith, emit
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent, value_of
from tilewright.patterns.views import Dimension
from tilewright.schedule.cpu_variants import PackedOnce
from tilewright.schedule.packed_once import PackedRows
from tilewright.schedule.schedules import PANEL
from tilewright.weights.integer_formats import GROUP


def row_words(variant: PackedOnce) -> int:
    return math.ceil(PackedRows(variant.row_type, variant.kc).words / PANEL) * PANEL


def pack_rows(
    problem: Problem,
    variant: PackedOnce,
    bindings: Bindings,
    batch: Index,
    rows: Span,
    into: Matrix,
) -> Block:
    """Runs the prologue for each row, and rounds the row to integers if the weights are."""
    prologue, depth = problem.prologue, Span(Index(0), Index(variant.kc))
    assert prologue is not None
    int_format = next(iter(problem.contractions.values())).int_format
    width = GROUP if int_format else prologue.width(variant.kc)
    for row in emit.loop(0, rows.length):
        read = prologue.reader(bindings, batch, rows.start + row)
        for run in runs(depth.start, depth.length, width, ragged=True):
            values = read(run)
            if int_format is None:
                into.row(row).store(Run(run.start, width), values)
                continue
            if run.is_masked:
                values = arith.select(run.mask(), values, vectors.constant(0, values))
            multiplier = Multiplier.of_integers(variant.row_type, int_format, problem.unit)
            store_group(multiplier, into.row(row), run.start // GROUP, values)
    return Block(into, Span(Index(0), rows.length), depth)


def single_row_tiles(strip: Tile, nr: int) -> Iterator[Tile]:
    """Divides the strip so that the panels of each tile lie as far apart as they can.

    Each panel of a tile then continues where that of the tile before ended, and memory delivers
    a few long streams faster than many short ones.
    """
    columns = strip.rhs.rows
    whole = columns.length // nr
    for number in emit.loop(0, columns.length.ceildiv(nr)):
        is_whole = number < whole
        first = emit.select(is_whole, number * PANEL, whole * nr)
        apart = Extent(1, ((emit.select(is_whole, whole, 1).value, None),))
        rhs = replace(strip.rhs, matrix=_spread(strip.rhs.matrix, columns.start + first, apart))
        if q := rhs.quantized:
            rhs = replace(rhs, quantized=(q[0], _spread(q[1], columns.start + first, apart)))
        axes = (Extent(nr // PANEL), apart * Extent(PANEL)), (Extent(PANEL), ONE)
        own = Span(Index(0), emit.select(is_whole, nr, columns.length % nr))
        acc = replace(strip.acc.corner(0, first), columns=Dimension(axes, is_tiled=True))
        yield replace(strip, rhs=replace(rhs, rows=own), acc=acc)


def _spread(weights: Matrix, first: Index, apart: Extent) -> Matrix:
    """Views the panels from the row `first` on, taking one in every `apart` of them."""
    (count, stride), within = weights.rows.axes
    rows = Dimension(((count, stride * apart), within), is_tiled=True)
    return replace(weights.corner(first, 0), rows=rows, sizes=value_of)
