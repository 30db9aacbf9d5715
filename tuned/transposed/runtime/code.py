"""Joins a source and its headers into the one text that is compiled, and by which its build is found again."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

LOCAL_INCLUDE = re.compile(r'^#include "([\w./]+)".*\n', re.MULTILINE)

Reader = Callable[[str], str]  # a file's text, by its path within a folder


def reader(folder: Path) -> Reader:
    return lambda name: read_text(folder / name)


def joined(source: str, home: str, read: Reader, included: set[str]) -> str:
    """`source`, which lies in `home`, with each header in place of its first #include."""

    def header(line: re.Match[str]) -> str:
        if (name := posixpath.normpath(posixpath.join(home, line[1]))) in included:
            return ""
        included.add(name)
        return joined(read(name).replace("#pragma once\n", ""), posixpath.dirname(name), read, included)

    return LOCAL_INCLUDE.sub(header, source)


def code_of(name: str, read: Reader) -> str:
    return joined(read(name), posixpath.dirname(name), read, set())


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def read_code(path: Path) -> str:
    return code_of(path.name, reader(path.parent))
