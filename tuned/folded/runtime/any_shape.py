"""Reads the kernels that a folder carries for the sizes that it was not tuned for."""

import json

from .selector import Entry, Kernel
from .code import Reader, code_of
from .regions import Region

REGIONS = "any_shape/regions.json"
STATED = ("dtype", "dtype_b", "out_dtype", "strides")  # of a Kernel


def any_shape_entries(read: Reader) -> list[Entry]:
    """In the order for `select`. A region gives each of its measures a least and a greatest value."""
    return [
        Entry(
            listed["source"],
            Kernel(code_of(f"any_shape/{listed['source']}", read), **{x: listed[x] for x in STATED if x in listed}),
            listed["arch"],
            tuple(Region(tuple(map(tuple, bounds))) for bounds in listed["regions"]),
        )
        for listed in json.loads(read(REGIONS))
    ]
