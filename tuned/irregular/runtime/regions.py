"""The shapes for which one kernel was measured to be the best."""

from typing import NamedTuple

MAX_SIZE = 2_000_000_000  # kernels count rows, columns, inner terms and matrices in 32 bits
ENDLESS = 1 << 62  # the upper bound of a region that has none


class Region(NamedTuple):
    """Shapes for which a kernel is the best there is."""

    bounds: tuple[tuple[str, int, int], ...] = ()  # a shape's attribute, and its least and greatest value
    speedup: float | None = None  # over torch, back to back. None where it is not sure to be faster

    def holds(self, shape: object, known: dict[str, int] | None = None) -> bool:
        """`known` keeps the shape's measures from one region to the next."""
        known = {} if known is None else known
        for measure, lo, hi in self.bounds:
            if measure not in known:
                known[measure] = getattr(shape, measure)
            if not lo <= known[measure] <= hi:
                return False
        return True
