"""What `tune --any-shape` needs of an operator: the shapes that occur, and how to tell them apart."""

import random
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from gemmsmith.library.tasks import Probe
from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import BaseSpec, Shape, operator_named
from gemmsmith.runtime.regions import Region


class BaseSpace(ABC):
    """The shapes of one spec. All names below are measures of its Shape."""

    # Those that regions may divide, with intensity, work and elements among them. Of two splits that gain as much, the
    # one on the earlier measure is taken.
    measures: ClassVar[Sequence[str]]
    # A win is trusted only near the shapes that were timed: not far below them in `floors`, nor, unless arithmetic
    # limits the kernel, far above them in `ceilings`.
    floors: ClassVar[Sequence[str]] = ("intensity", "work")
    ceilings: ClassVar[Sequence[str]] = ("work",)
    # Of the ceilings, those in which times become linear, and from which size on. A clear win there has no ceiling.
    steady_from: ClassVar[Mapping[str, int]] = {}
    # For predicting times: how far apart a doubling puts two shapes, and after how many doublings it stops mattering.
    distances: ClassVar[Sequence[tuple[str, float, int]]] = (("work", 0.5, 64), ("elements", 0.5, 64))
    switches: ClassVar[Mapping[str, float]] = {}  # and how far apart a flag puts them
    candidates: ClassVar[Mapping[str, int]] = {"cuda": 56, "cpu": 8}  # the most to time, by the kind of device
    kernels: ClassVar[Mapping[str, tuple[int, int]]] = {"cuda": (1, 4), "cpu": (1, 2)}  # the least and most to keep
    maps: ClassVar[Mapping[str, Mapping[str, str]]] = {}  # for the report, by caption: two measures and their labels
    precisions: ClassVar[Sequence[str]] = ("full",)  # at which its float32 specs can be made
    share: ClassVar[float] = 1.0  # of the search's time, beside the library's other specs

    def __init__(self, spec: BaseSpec) -> None:
        self.spec = spec

    @classmethod
    def of(cls, spec: BaseSpec) -> "BaseSpace":
        return cls(spec)

    @property
    def variants(self) -> Sequence[Hashable]:
        """Those of the spec's that its shapes need."""
        return self.spec.variants

    @staticmethod
    @abstractmethod
    def specs(dtype: str, device_kind: str) -> Sequence[BaseSpec]:
        """A library's, each searched by itself. If two compute a call, the later is tried first. Raises InputError."""

    @abstractmethod
    def spread(self, seed: int) -> Iterator[Shape]:
        """Never ends, and heeds no limit of time or memory. Each shape's variant is among `variants`."""

    def worth_trying(self, config: Config) -> bool:
        return True

    def kind(self, shape: Shape) -> Hashable:
        """Shapes of different kinds may want different kernels, so the cost model's best for each is tried."""
        return None

    def probes(
        self, candidate: int, shapes: list[Shape], regions: list[Region], device_kind: str
    ) -> tuple[list[Probe], list[Probe]]:
        """The checks that a kernel must pass, one of them whole, and those to make while there is time.

        `shapes` are timed ones in its `regions` that are cheap to check.
        """
        drawn = random.Random(candidate).sample(shapes, len(shapes))
        each = {self.spec.variant(shape): Probe(candidate, shape) for shape in drawn}
        return [*each.values(), Probe(candidate, drawn[0], whole=True)], [Probe(candidate, one) for one in drawn[1:16]]

    def measure(self, shapes: Sequence[Shape]) -> NDArray[np.int64]:
        """By measure and shape."""
        return np.array([[getattr(shape, name) for shape in shapes] for name in self.measures], dtype=np.int64)


def space_of(spec: BaseSpec) -> BaseSpace:
    return cast(BaseSpace, operator_named(spec.op).part("space").of(spec))
