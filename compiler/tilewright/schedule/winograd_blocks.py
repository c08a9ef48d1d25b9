"""How many tiles a convolution in Winograd's form takes through all its steps at a time."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.schedule.cpu_heuristics import F32_BYTES
from tilewright.schedule.traits import register_tile
from tilewright.targets import Cpu
from tilewright.targets.table import MAX_SCRATCH_BYTES

# Each block reads all the filters again. This many tiles hide that even if they come from the
# shared cache, and more would only push them out of L2.
_LEAST_TILES, _MOST_TILES = 12, 24
# The share of the scratch that a block may take. The filters and the image pass through the rest.
_SHARE = 0.7

LEAST_IMAGE_TILES = 8 * _MOST_TILES
"""An image of fewer tiles has too few blocks to share among workers, and keeps three kernels."""


@dataclass(frozen=True)
class WinogradBlock:
    tiles: int
    mr: int
    nr: int

    @staticmethod
    def choose(points: int, channels: int, features: int, cpu: Cpu) -> WinogradBlock | None:
        """Chooses the block and its register tile. Returns None if too few tiles fit."""
        mr, nr = register_tile(cpu.vectors, features)
        room = _SHARE * min(cpu.l2_bytes, MAX_SCRATCH_BYTES)
        tiles = (
            min(_MOST_TILES, int(room) // (points * (channels + features) * F32_BYTES)) // mr * mr
        )
        return WinogradBlock(tiles, mr, nr) if tiles >= _LEAST_TILES else None
