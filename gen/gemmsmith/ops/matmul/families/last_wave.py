"""How stream-K cuts the tiles of the last wave along k, so that no multiprocessor idles in it."""

from typing import NamedTuple

from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import tile_count
from gemmsmith.protocol.config import ceil_div

MOST_RESTS = 7
LEAD_COST, TURN_COST, ADDING_COST = 4, 8, 5  # in steps of k


class LastWave(NamedTuple):
    tiles: int = 0  # that are cut
    rests: int = 0  # of each, after its head
    saved_steps: int = 0

    @classmethod
    def of(cls, all_tiles: int, steps: int, resident: int) -> "LastWave":
        """Mirrors its namesake in include/last_wave.cuh."""
        tiles, best = all_tiles % resident, cls()
        idle = resident - tiles
        for rests in range(1, 1 + min(MOST_RESTS, max(1, idle // tiles)) if tiles else 0):
            turns = ceil_div(rests * tiles, idle)
            saved = rests * ((steps - LEAD_COST - (turns - 1) * TURN_COST) // (turns + rests) - ADDING_COST)
            if saved > max(best.saved_steps, ADDING_COST):
                best = cls(tiles, rests, saved)
        return best


class StreamK(NamedTuple):
    """What decides the cut, beside the shape."""

    rows: int  # of a tile
    columns: int
    step: int
    warps: int  # that sum a tile
    resident: int

    def last_wave(self, shape: Shape) -> LastWave:
        return LastWave.of(tile_count(shape, self.rows, self.columns), ceil_div(shape.k, self.step), self.resident)

    def bytes_for(self, shape: Shape) -> tuple[int, int]:
        """Of the parts' sums and scales, and of the counts of those that are done."""
        tiles, rests, _ = self.last_wave(shape)
        return tiles * (1 + rests) * (4 * self.rows * self.columns + 512 * self.warps), tiles * self.warps * 4
