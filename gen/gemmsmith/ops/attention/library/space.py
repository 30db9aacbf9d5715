"""The shapes of attention that a library is made for, how they are told apart, and where its kernels are checked."""

import math
import random
from collections.abc import Iterator
from typing import ClassVar

from gemmsmith.errors import InputError
from gemmsmith.library.space import BaseSpace
from gemmsmith.library.tasks import Probe
from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE
from gemmsmith.ops.attention.spec import AttentionShape, AttentionSpec
from gemmsmith.runtime.regions import Region

# Each range of head sizes has kernels of its own, which are timed at its greatest.
SIZES = {"cuda": ((1, 32), (33, 64), (65, 96), (97, LARGEST_SIZE)), "cpu": ((1, LARGEST_SIZE),)}
DROPOUT = {"cuda": 0.1, "cpu": 0.0}
HEADS = (1, 2, 4, 6, 8, 12, 16, 20, 32)
MOST_BATCH, MOST_ROWS, MOST_SCORES = 1 << 13, 1 << 20, 1 << 31  # a larger call has only more waves of the same jobs
MOST_STORED_SCORES = 1 << 28  # in a mask, or on torch's math path
TELLING_LENGTH = 32  # below it, errors are too few to compare in norm


class Space(BaseSpace):
    spec: AttentionSpec

    measures = (
        *("intensity", "work", "elements", "queries", "keys", "query_rows", "key_rows", "sequences", "key_fill"),
        *("causal", "biased", "dropout", "decomposed"),
    )
    floors, ceilings = ("work", "sequences"), ("keys",)
    distances = (
        *(("work", 0.4, 64), ("elements", 0.4, 64), ("sequences", 0.6, 9)),
        *(("queries", 0.8, 11), ("keys", 0.8, 11), ("key_fill", 3.0, 7)),
    )
    switches: ClassVar = {"causal": 1.5, "biased": 2.0, "dropout": 2.0, "decomposed": 3.0}
    candidates: ClassVar = {"cuda": 12, "cpu": 3}
    kernels: ClassVar = {"cuda": (6, 6), "cpu": (1, 2)}
    maps: ClassVar = {"the two lengths": {"queries": "queries", "keys": "keys"}}

    @staticmethod
    def specs(dtype: str, device_kind: str) -> list[AttentionSpec]:
        if dtype != "float32":
            raise InputError(f"--dtype {dtype[:40]} does not go with --attention, which is in float32")
        return [
            AttentionSpec(shape, DROPOUT[device_kind], sizes)
            for sizes in SIZES[device_kind]
            for gradients in (False, True)
            for shape in [AttentionShape(8, 16, 16, 1024, 1024, sizes[1], sizes[1], False, gradients=gradients)]
        ]

    def spread(self, seed: int) -> Iterator[AttentionShape]:
        draw, kinds = random.Random(seed), self.spec.typical_shapes
        while True:
            kind = draw.choice([kinds[0], kinds[0], *kinds])
            decomposed = not kind.dropout and draw.random() < 0.25
            queries, keys = lengths(draw)
            heads, group = draw.choice(HEADS), draw.choice((1, 2, 4, 8)) if decomposed else 1
            may_be_causal = queries == keys and not (kind.biased or (decomposed and kind.mask))
            shape = kind._replace(
                batch=min(MOST_BATCH, math.ceil(2 ** draw.triangular(8, 20, 17) / heads / max(queries, keys))),
                heads=-(-heads // group) * group,
                key_heads=-(-heads // group),
                queries=queries,
                keys=keys,
                causal=may_be_causal and draw.random() < 0.45,
                decomposed=decomposed,
            )
            stored = queries * keys * (shape.sequences if decomposed else shape.heads * kind.biased)
            rows = shape.sequences * max(queries, keys)
            if rows <= MOST_ROWS and shape.scores <= MOST_SCORES and stored <= MOST_STORED_SCORES:
                yield shape

    def probes(
        self, candidate: int, shapes: list[AttentionShape], regions: list[Region], device_kind: str
    ) -> tuple[list[Probe], list[Probe]]:
        """Each build at ragged lengths, with grouped heads. Then the kernel's own shapes."""
        ragged = [
            kind._replace(batch=2, heads=4, key_heads=2, queries=139, keys=203, causal=bool(turn % 2))
            for turn, kind in enumerate(self.spec.typical_shapes)
        ]
        biased = next(shape for shape in ragged if shape.biased)
        own = [shape for shape in shapes if shape.least_size >= TELLING_LENGTH]
        needed = [Probe(candidate, shape, whole=shape is biased) for shape in ragged]
        return needed, [Probe(candidate, shape) for shape in random.Random(candidate).sample(own, min(len(own), 2))]


def lengths(draw: random.Random) -> tuple[int, int]:
    """Of the queries and the keys: mostly equal, as in self-attention."""

    def length(least_octave: int) -> int:
        octave = draw.triangular(least_octave, 13.5, 9.5)
        return round(2 ** (round(octave) if draw.random() < 0.4 else octave))

    kind = draw.random()
    if kind < 0.68:
        return (same := length(3)), same
    return (1 if kind < 0.76 else length(0)), length(0)
