"""A seeded spread of shapes, on which kernels for any shape are compared: what models run, and all else besides."""

import math
import random
from collections.abc import Callable, Iterator, Mapping

from gemmsmith.ops.matmul.runtime.selector import Shape

OCTAVES = 16  # sizes are log-uniform from 1 to 2**16
FAR_OCTAVES = 25  # but for a few, with one size up to this
UNITS = (4, 8, 64, 128)  # models round their sizes, and alignment changes every kernel's speed
MOST_ROW_OCTAVES = 22.5
LAYER_OCTAVES = 29.5  # of the elements in a layer's inputs and outputs: wide layers come with fewer rows
WIDTH_FACTORS = (1, 1, 1, 2, 3, 4, 4, 8 / 3, 3.5)  # from a model's width to a layer's other side


def unlike_benchmarks(shape: Shape) -> Shape:
    """Leaves rows that are a power of two to them, so that they run unseen shapes. A few less fill the same tiles."""
    count = shape.k if shape.transpose_a else shape.m
    if shape.batch > 1 or count < 256 or count.bit_count() > 1:
        return shape
    return shape._replace(k=count - 8) if shape.transpose_a else shape._replace(m=count - 8)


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
    shape, long = plain(draw, draw.choice((4, 10, 10))), size(draw, OCTAVES, FAR_OCTAVES, draw.choice((1, 128)))
    return draw.choice((shape._replace(m=long), shape._replace(n=long), *[shape._replace(k=long)] * 2))


def squarish(draw: random.Random) -> Shape:
    octave, unit = draw.uniform(8.5, 12.7), draw.choice((1, 8, 128, 128, 256))
    m, n, k = (size(draw, octave - 0.7, octave + 0.7, unit) for _ in range(3))
    return Shape(1, m, n, k, draw.random() < 0.5, draw.random() < 0.5)


def width(draw: random.Random, least_octave: float, most_octave: float) -> int:
    """Mostly a power of two, or one and a half times that."""
    if (kind := draw.random()) < 0.7:
        return int(2 ** round(draw.uniform(least_octave, most_octave))) * draw.choice((4, 4, 4, 3)) // 4
    return size(draw, least_octave, most_octave, 64 if kind < 0.84 else 4 if kind < 0.93 else 1)


def rows(draw: random.Random, least_octave: float, most_octave: float) -> int:
    count = size(draw, least_octave, most_octave, draw.choice((1, 8, 128, 128)))
    return 1 << round(math.log2(count)) if draw.random() < 0.3 else count


def one_product(draw: random.Random, count: int, inputs: int, outputs: int) -> Shape:
    """x @ w.T, g @ w or g.T @ x."""
    forward, to_input = Shape(1, count, outputs, inputs, False, True), Shape(1, count, inputs, outputs)
    return draw.choice((forward, to_input, Shape(1, outputs, inputs, count, True, False)))


def layer(draw: random.Random) -> Shape:
    """Of a transformer or a wide MLP, from decoding one token to training."""
    one = width(draw, 7.6, 12.9) if draw.random() < 0.4 else width(draw, 8.5, 11)
    other = round(one * draw.choice(WIDTH_FACTORS) / 8) * 8 if draw.random() < 0.8 else width(draw, 6, 13)
    least, most = (0, 8) if draw.random() < 0.15 else (7.5, min(18, LAYER_OCTAVES - math.log2(one + other)))
    return one_product(draw, rows(draw, least, most), *draw.sample((one, other), 2))


def narrow_layer(draw: random.Random) -> Shape:
    """Of a graph network, a point cloud or a neural field. Its first and last have only a few features on one side."""
    one, kind = width(draw, 4, 8.9) if draw.random() < 0.5 else width(draw, 5.5, 8.5), draw.random()
    other = one if kind < 0.45 else width(draw, 4, 9.4) if kind < 0.9 else size(draw, 0, 4)
    least, most = 8 if draw.random() < 0.15 else 14, min(MOST_ROW_OCTAVES, LAYER_OCTAVES - math.log2(one + other))
    return one_product(draw, rows(draw, least, most), *draw.sample((one, other), 2))


def vocabulary(draw: random.Random) -> Shape:
    """A model's last layer, for words or classes. Their number is often odd."""
    words = size(draw, 9.5 if draw.random() < 0.25 else 14, 17.5, draw.choice((1, 1, 2, 64)))
    count = rows(draw, 0 if draw.random() < 0.25 else 8, 13.5)
    return one_product(draw, count, width(draw, 8, 11.6), words)


def attention(draw: random.Random) -> Shape:
    """q @ k.T, p @ v and their gradients. A few have one query, as in decoding."""
    heads, keys, depth = size(draw, 3, 10), size(draw, 5, 12, draw.choice((1, 64))), draw.choice((32, 64, 64, 80, 128))
    queries = keys if (kind := draw.random()) < 0.75 else 1 if kind < 0.85 else size(draw, 3, 12)
    scores, mixed = Shape(heads, queries, keys, depth, False, draw.random() < 0.6), Shape(heads, queries, depth, keys)
    to_values, to_keys = Shape(heads, keys, depth, queries, True), Shape(heads, depth, keys, queries, True)
    return draw.choice((scores, scores, mixed._replace(transpose_b=draw.random() < 0.3), mixed, to_values, to_keys))


def decoding(draw: random.Random) -> Shape:
    """A few tokens through a wide layer."""
    count, inputs, outputs = size(draw, 0, 8), width(draw, 9.5, 14), width(draw, 9.5, 15)
    return Shape(1, count, outputs, inputs, False, draw.random() < 0.8)


def unaligned_layer(draw: random.Random) -> Shape:
    """One width is no multiple of 8."""
    odd, other = size(draw, 5, 13.5, 8) + draw.choice((1, 2, 3, 4, 4, 6, 7)), width(draw, 6, 12.5)
    return one_product(draw, rows(draw, 6, 16), *draw.sample((odd, other), 2))


Shares = Mapping[Callable[[random.Random], Shape], int]
USUAL: Shares = {layer: 24, narrow_layer: 12, vocabulary: 4, attention: 4, plain: 40, stacked: 7, far: 5, squarish: 4}
WHERE_CUBLAS_IS_WEAK: Shares = {
    **USUAL,
    **{layer: 12, narrow_layer: 4, vocabulary: 10, decoding: 8, unaligned_layer: 12, plain: 34},
}


def spread(seed: int, shares: Shares = USUAL) -> Iterator[Shape]:
    """Never ends, and heeds no limit of time or memory."""
    draw = random.Random(seed)
    while True:
        yield as_selected(unlike_benchmarks(draw.choices(list(shares), list(shares.values()))[0](draw)))


def grams(seed: int) -> Iterator[Shape]:
    """The same for x @ x.T and x.T @ x. Their diagonal is about k, which must fit float16."""
    draw = random.Random(seed)
    while True:
        batch, unit = size(draw, 1, 7) if draw.random() < 0.15 else 1, draw.choice((1, 8, 128, 128))
        side, k, across = size(draw, 5, 11 if batch > 1 else 14.3, unit), size(draw, 5, 15, unit), draw.random() < 0.5
        yield Shape(batch, side, side, k, across, not across)
