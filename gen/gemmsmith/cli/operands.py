"""What the words after `tune` and `emit` stand for: two shapes, a problem file, or files of many problems."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.kinds import read_record
from gemmsmith.artifact.manifest import MANIFEST
from gemmsmith.artifact.program import Program
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import Problem, parse_shape
from gemmsmith.tuning.program_request import Source

FILES = "a workload (.json), a list of shapes (.csv) or a problem file (.py)"


class Kind(NamedTuple):
    """The flags that describe a problem, named as Problem's fields."""

    transpose_a: bool = False
    transpose_b: bool = False
    dtype: str | None = None
    precision: str = "full"
    dynamic_rows: bool = False
    bias: bool = False
    activation: str | None = None
    dynamic_inner: bool = False
    result: str = "full"
    dtype_a: str | None = None
    dtype_b: str | None = None
    out_dtype: str | None = None

    def problem(self, a: tuple[int, ...], b: tuple[int, ...]) -> Problem:
        """`dtype` is for the operands that have none of their own."""
        fields, both = self._asdict(), "float32" if self.dtype is None else self.dtype
        dtype_a, dtype_b = (both if own is None else own for own in (fields.pop("dtype_a"), self.dtype_b))
        fields.update(dtype=dtype_a, dtype_b=dtype_b)
        return Problem(a, b, **fields)

    def given(self) -> list[str]:
        changed = (field for field, value in self._asdict().items() if value != self._field_defaults[field])
        return [f"--{field.replace('_', '-')}" for field in changed]


def is_path(word: str) -> bool:
    """A shape stays one, even if a file has its name."""
    if re.fullmatch(r"[-\d\s,xX×()\[\]]*", word):
        return False
    return bool(re.search(r"/|\.[A-Za-z]\w+$", word)) or Path(word[:250]).exists()


def files_among(operands: list[str]) -> list[Path]:
    """Each once, or none where the operands are shapes."""
    if unknown := [word for word in operands if word.startswith("-") and not word[1:2].isdigit()]:
        raise InputError(f"no such option: {unknown[0][:80]}")
    paths = [Path(word) for word in operands if is_path(word)]
    for path in paths:
        if path.name in (MANIFEST, "__init__.py") and path.parent in tuned_folders(path.parent):
            raise InputError(f"{path} is part of a tuned folder. {tuning_again(path.parent)}")
        if path.is_dir() and (folders := tuned_folders(path)):
            if folders == [path]:
                raise InputError(f"{path} is a tuned folder, not a problem. {tuning_again(path)}")
            raise InputError(f"{path} is a folder of winners: `gemmsmith list` shows them, and --out saves more there")
        if path.is_dir():
            raise InputError(f"{path} is a folder: name the files in it, each {FILES}")
        if not path.exists():
            raise InputError(f"no such problem file: {path}" if path.suffix == ".py" else f"there is no file {path}")
    if paths and (others := [word for word in operands if not is_path(word)]):
        raise InputError(f"a file comes alone or with other files, but {paths[0]} comes with {others[0][:80]!r}")
    return list({path.resolve(): path for path in paths}.values())


def tuning_again(folder: Path) -> str:
    return f"`gemmsmith reproduce` checks it, and it was made by: {read_record(folder).command}"


def check_flags_for_many(paths: list[Path], kind: Kind, name: str | None) -> None:
    """Rows may be dynamic in problem files, which leave that open."""
    lists = [path for path in paths if path.suffix != ".py"]
    open_flags = kind._replace(dtype=None, precision="full", dynamic_rows=kind.dynamic_rows and bool(lists))
    if given := [*open_flags.given(), *["--name"] * (name is not None)]:
        what = f"{lists[0]}, which describes each problem itself" if lists else "several files"
        raise InputError(f"{given[0]} does not go with {what}")


def check_problem_file(path: Path) -> None:
    if path.suffix != ".py":
        raise InputError(f"{path} is no problem file, as emit needs: workloads and tables are for `tune`")


def problem_file(path: Path, dtype: str | None, precision: str, dynamic_rows: bool = False) -> tuple[Problem, Source]:
    from gemmsmith.fusing.problem_file import read_problem_file  # it imports torch

    return read_problem_file(path, dtype=dtype, precision=precision, dynamic_rows=dynamic_rows)


def problem_of(operands: list[str], kind: Kind) -> tuple[Problem, Source]:
    if not (paths := files_among(operands)):
        if len(operands) != 2:
            given = f"only {operands[0][:80]!r}" if len(operands) == 1 else f"{len(operands)} operands"
            raise InputError(f"expected two shapes, such as 512x384 384x640, or an existing file, but got {given}")
        return kind.problem(*map(parse_shape, operands)), None
    check_problem_file(paths[0])
    if flags := Kind(dtype_a=kind.dtype_a, dtype_b=kind.dtype_b, out_dtype=kind.out_dtype).given():
        raise InputError(f"{flags[0]} does not go with {operands[0]}: for a mixed product, give its two shapes")
    problem, source = problem_file(paths[0], kind.dtype, kind.precision, kind.dynamic_rows)
    if isinstance(source, Program):
        if flags := kind._replace(dtype=None, precision="full", dynamic_rows=False).given():
            raise InputError(f"{flags[0]} does not go with {operands[0]}, which is more than one bare product or layer")
        return problem, source
    for field in ("transpose_a", "transpose_b", "bias", "activation"):
        if (asked := getattr(kind, field)) and asked != getattr(problem, field):
            flag = f"--{field.replace('_', '-')}" + ("" if asked is True else f" {asked}")
            raise InputError(f"{flag} contradicts {operands[0]}, which computes {problem} in {problem.arithmetic}")
    if kind.result != "full":
        raise InputError(f"--result does not go with {operands[0]}, which computes {problem}")
    return replace(problem, dynamic_inner=kind.dynamic_inner), source
