"""Joins a source and its headers into the one text that is compiled, and by which its build is found again."""

import re
from pathlib import Path

LOCAL_INCLUDE = re.compile(r'^#include "([\w./]+)".*\n', re.MULTILINE)


def self_contained(source: str, folder: Path, seen: set[Path] | None = None) -> str:
    """`source`, which lies in `folder`, with each header in place of its first #include."""
    included = set() if seen is None else seen

    def header(line: re.Match[str]) -> str:
        if (path := folder / line[1]) in included:
            return ""
        included.add(path)
        return self_contained(read_text(path).replace("#pragma once\n", ""), path.parent, included)

    return LOCAL_INCLUDE.sub(header, source)


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def read_code(path: Path) -> str:
    return self_contained(read_text(path), path.parent)
