"""Reads the JSON files that gemmsmith stores into dataclasses, and appends to its logs.

Every record comes in through `parse`, which brings those of older formats up to date.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gemmsmith.artifact.migration import with_todays_code
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.families import FAMILIES

Record = TypeVar("Record")

ADDED_KNOBS = {"gemv": ("swap_ab",), "wgmma": ("stage_split", "pack_meanwhile", "stream_k")}  # 0 where they are missing


class Versioned(msgspec.Struct):
    format: int


class OutOfRange:
    """Takes the place of NaN or a huge number, so that msgspec refuses it and names its field."""


def bounded(kind: type[int | float], limit: float) -> Any:
    return lambda text: number if abs(number := kind(text)) < limit else OutOfRange()


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Any JSON object. In format 1, wgmma's knob `direct` was 0 for no operand, 1 for A and 2 for B."""
    if "result_views" in record or ("reference" in record and "code" in record):
        return with_todays_code(record)
    family, knobs = record.get("family"), record.get("knobs")
    if not isinstance(family, str) or not isinstance(knobs, dict):
        return record
    if family == "wgmma" and (direct := knobs.get("direct")) in (0, 1, 2):
        renamed = {**knobs, "register_split": int(direct != 0), "swap_ab": int(direct == 2)}
        knobs = {name: renamed[name] for name in FAMILIES[family].choices() if name in renamed}
    return record | {"knobs": knobs | {name: knobs.get(name, 0) for name in ADDED_KNOBS.get(family, ())}}


def parse(text: bytes) -> tuple[int, Any]:
    """The format's version, and the content. Raises ValueError for what is no record."""
    whole, real = bounded(int, 2**63), bounded(float, math.inf)
    content = json.loads(text, object_hook=migrated, parse_int=whole, parse_float=real, parse_constant=real)
    return msgspec.convert(content, Versioned).format, content


def read_versioned(path: Path, kind: type[Record], newest: int, complaint: str) -> Record:
    """A dataclass from a file with a `format` of at most `newest`. `complaint` says what a file is that holds none."""
    try:
        version, content = parse(path.read_bytes())
        if version <= newest:
            return msgspec.convert(content, kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is {complaint}: {error}") from None
    raise InputError(f"{path} has format {version}, and this gemmsmith reads up to {newest}: upgrade gemmsmith")


def read_log(path: Path, kinds: dict[str | None, type[Record]], newest: int) -> Iterator[Record]:
    """A record for each line, of the type that its `kind` names. Lines that a kill has torn are left out."""
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
            version, content = parse(line)
            if 1 <= version <= newest:
                yield msgspec.convert(content, kinds[content.get("kind")])


def append_to_log(path: Path, lines: Iterable[dict[str, object]], sync: bool) -> None:
    """With `sync`, they also survive a power cut, which costs some milliseconds."""
    with path.open("a+b") as file:
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")  # after a torn line
        file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        file.flush()
        if sync:
            os.fsync(file.fileno())
