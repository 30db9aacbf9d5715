"""Reads dataclasses back from JSON, and names the field that is wrong."""

import dataclasses
import functools
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from gemmsmith.errors import InputError

Record = TypeVar("Record")


def decode(kind: type[Record], value: Any, path: str = "") -> Record:
    """Raises ValueError unless `value` is what dataclasses.asdict and json would have made of a `kind`."""
    return typing.cast(Record, _decode(kind, value, path))


def read_versioned(path: Path, kind: type[Record], newest: int, complaint: str, object_hook: Any = None) -> Record:
    """A JSON file with a `format` of at most `newest`. `complaint` says what the file is if it cannot be read."""
    try:
        content = json.loads(path.read_bytes(), object_hook=object_hook)
        version = decode(int, content.get("format") if isinstance(content, dict) else None, "format")
        if version <= newest:
            return decode(kind, content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is {complaint}: {error}") from None
    raise InputError(f"{path} has format {version}, and this gemmsmith reads up to {newest}: upgrade gemmsmith")


@functools.cache
def _anatomy(kind: Any) -> tuple[Any, tuple[Any, ...], list[tuple[str, Any, bool]] | None]:
    """A type's origin and arguments. For a dataclass also each field's name, its type, and whether it is required."""
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return typing.get_origin(kind), typing.get_args(kind), None
    hints = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind)  # a required one has MISSING for both defaults
    return None, (), [(one.name, hints[one.name], one.default is one.default_factory) for one in fields]


def _decode(kind: Any, value: Any, path: str) -> Any:
    if type(value) is kind and (math.isfinite(value) if kind is float else kind in (str, bool)):  # as most are
        return value
    origin, parts, fields = _anatomy(kind)
    if origin is types.UnionType:  # always "something or None"
        return None if value is None else _decode(parts[0], value, path)
    if origin in (list, tuple) and isinstance(value, list):
        if parts[0] is float and set(map(type, value)) == {float} and all(map(math.isfinite, value)):
            return origin(value)
        return origin(_decode(parts[0], item, f"{path}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(parts[1], item, f"{path}.{key}") for key, item in value.items()}
    if fields is not None and isinstance(value, dict):
        given, prefix = {}, f"{path}." if path else ""
        for name, hint, required in fields:
            if name in value:
                given[name] = _decode(hint, value[name], prefix + name)
            elif required:
                raise ValueError(f"{prefix}{name} is missing")
        return kind(**given)
    if type(value) is int and abs(value) >= 1 << 63:
        raise ValueError(f"{path or 'the top level'} is too large")
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if origin is typing.Literal and value in parts:
        return value
    if kind is int and type(value) is int:
        return value
    raise ValueError(f"{path or 'the top level'} cannot be {repr(value)[:40]}")
