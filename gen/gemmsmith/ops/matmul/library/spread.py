"""A seeded spread of shapes, on which kernels for any shape are compared."""

import random
from collections.abc import Callable, Iterator

from gemmsmith.ops.matmul.runtime.selector import Shape

OCTAVES = 16  # sizes are log-uniform from 1 to 2**16
FAR_OCTAVES = 25  # but for a few, with one size up to this
UNITS = (4, 8, 64, 128)  # models round their sizes, and alignment changes every kernel's speed


def spread(seed: int) -> Iterator[Shape]:
    """Never ends, and heeds no limit of time or memory."""
    draw = random.Random(seed)
    shares: dict[Callable[[random.Random], Shape], int] = {plain: 76, stacked: 12, far: 5, layer: 5, attention: 2}
    while True:
        yield as_selected(draw.choices(list(shares), list(shares.values()))[0](draw))


def as_selected(shape: Shape) -> Shape:
    """A single row or column is the same memory in both layouts, and Shape.of names one of them."""
    return shape._replace(
        transpose_a=shape.k == 1 or (shape.m > 1 and shape.transpose_a),
        transpose_b=shape.n == 1 or (shape.k > 1 and shape.transpose_b),
    )


def size(draw: random.Random, least_octave: float, most_octave: float, unit: int = 1) -> int:
    exact = round(2 ** draw.uniform(least_octave, most_octave))
    unit = next(smaller for smaller in (unit, 8, 4, 1) if smaller <= min(unit, exact))
    return round(exact / unit) * unit


def plain(draw: random.Random, octaves: int = OCTAVES) -> Shape:
    unit = draw.choice(UNITS) if draw.random() < 0.45 else 1
    m, n, k = (size(draw, 0, octaves, unit if draw.random() < 0.9 else 1) for _ in range(3))
    return Shape(1, m, n, k, draw.random() < 0.5, draw.random() < 0.5)


def stacked(draw: random.Random) -> Shape:
    shared = draw.random()
    octaves, batch_octaves = draw.choice(((13, 8), (13, 8), (7, 18)))
    batch = size(draw, 1, batch_octaves)
    return plain(draw, octaves)._replace(batch=batch, shared_a=shared < 0.1, shared_b=shared > 0.9)


def far(draw: random.Random) -> Shape:
    shape, long = plain(draw, 10), size(draw, OCTAVES, FAR_OCTAVES, draw.choice((1, 128)))
    return draw.choice((shape._replace(m=long), shape._replace(n=long), *[shape._replace(k=long)] * 2))


def layer(draw: random.Random) -> Shape:
    """A linear layer on many tokens, or one of its gradients. A vocabulary is wide, and of any size."""
    rows, inputs = size(draw, 9, 15, draw.choice((1, 8, 128))), size(draw, 8.5, 13, 128)
    outputs = size(draw, 14.5, 16) if draw.random() < 0.2 else size(draw, 8.5, 14, 128)
    if outputs < 1 << 14 and draw.random() < 0.5:
        inputs, outputs = outputs, inputs
    forward = Shape(1, rows, outputs, inputs, transpose_b=draw.random() < 0.5)
    backward = forward._replace(n=inputs, k=outputs)
    m, n = draw.sample((inputs, outputs), 2)
    return draw.choice((forward, backward, Shape(1, m, n, rows, True, False)))


def attention(draw: random.Random) -> Shape:
    heads, length, width = size(draw, 3, 9), size(draw, 6, 12, draw.choice((1, 64))), draw.choice((32, 64, 80, 128))
    scores = Shape(heads, length, length, width, False, draw.random() < 0.7)
    return draw.choice((scores, Shape(heads, length, width, length, draw.random() < 0.5, draw.random() < 0.2)))
