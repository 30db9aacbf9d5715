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
from gemmsmith.protocol.operator import DEFAULT_OPERATOR, operator_named, operators

Record = TypeVar("Record")

# A folder keeps its own code, and no reader can migrate that. `parse` says in `quirks` how it differs from today's.
OUTDATED = "outdated"  # `gemmsmith upgrade` would mend faults in it
PRIVATE_CACHE_KEYS = "private cache keys"  # its module finds builds by a key of its own, and only those for this CPU
FLOAT64_REPAIR = "float64 repair"  # its tensor-core kernels for sm_90a repair in float64, even where that is slow
OWN_NATIVE_FLAGS = "own native flags"  # its module builds the native path with OLD_NATIVE_FLAGS
QUIRKS = {1: (OUTDATED, PRIVATE_CACHE_KEYS), 2: (OUTDATED, FLOAT64_REPAIR, OWN_NATIVE_FLAGS)}
OLD_NATIVE_FLAGS = (
    "-std=c++20 -w -O1 -DNDEBUG -fno-plt -fno-semantic-interposition"
    " -DALIGNMENT_BYTES=16 -DMOST_OPERANDS=8 -DMOST_ROUTES=4096 -DCALL_BYTES=240"
)


class Versioned(msgspec.Struct):
    format: int


class HasOperator(msgspec.Struct):
    op: str = DEFAULT_OPERATOR


class OutOfRange:
    """Takes the place of NaN or a huge number, so that msgspec refuses it and names its field."""


def bounded(kind: type[int | float], limit: float) -> Any:
    return lambda text: number if abs(number := kind(text)) < limit else OutOfRange()


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Any JSON object, as today's format has it."""
    if "result_views" in record or ("reference" in record and "code" in record):
        return with_todays_code(record)
    family, knobs = record.get("family"), record.get("knobs")
    if not isinstance(family, str) or not isinstance(knobs, dict):
        return record
    for operator in operators().values():
        knobs = operator.migrate_knobs(family, knobs)
    return record | {"knobs": knobs}


def of_its_operator(kind: type, record: Any) -> Any:
    """Reads a problem, a spec or a call as the class of the operator that it names."""
    operator = operator_named(msgspec.convert(record, HasOperator).op)
    for one in (operator.problem, operator.spec, operator.call):
        if one and issubclass(one, kind):
            return msgspec.convert(operator.migrate_problem(record) if one is operator.problem else record, one)
    raise InputError(f"this gemmsmith cannot tune recorded calls of {operator.name}: upgrade gemmsmith")


def parse(text: bytes) -> tuple[int, Any]:
    """The format's version, and the content. Raises ValueError for what is no record."""
    whole, real = bounded(int, 2**63), bounded(float, math.inf)
    content = json.loads(text, object_hook=migrated, parse_int=whole, parse_float=real, parse_constant=real)
    version = msgspec.convert(content, Versioned).format
    return version, content | {"quirks": QUIRKS.get(version, ())}


def read_versioned(path: Path, kind: type[Record], newest: int, complaint: str) -> Record:
    """A dataclass from a file with a `format` of at most `newest`. `complaint` says what a file is that holds none."""
    try:
        version, content = parse(path.read_bytes())
        if version <= newest:
            return msgspec.convert(content, kind, dec_hook=of_its_operator)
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
