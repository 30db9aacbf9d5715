"""What the words after `tune` and `emit` stand for: two shapes, a problem file, or files of many problems."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from gemmsmith.artifact.finding import tuned_folders
from gemmsmith.artifact.kinds import read_record
from gemmsmith.artifact.manifest import MANIFEST
from gemmsmith.artifact.program import Program
from gemmsmith.asking import problem_asked
from gemmsmith.errors import InputError
from gemmsmith.ops.matmul.problem import SHORTHANDS, Problem, parse_shape, without_shorthands
from gemmsmith.protocol.operator import BaseProblem
from gemmsmith.tuning.program_request import Source

FILES = "a workload (.json), a list of shapes (.csv) or a problem file (.py)"


Flags = dict[str, Any]  # the options that describe a product and were given, by their names in Problem
FILE_FLAGS = ("dtype", "precision", "dynamic_rows")  # a problem file leaves these open


def problem_flags(options: Mapping[str, Any]) -> Flags:
    defaults = {one.name: one.default for one in fields(Problem)} | {"dtype": None, "dtype_a": None}
    defaults |= dict.fromkeys(SHORTHANDS, False)
    return {name: options[name] for name, default in defaults.items() if options.get(name, default) != default}


def spelled(flags: Iterable[str], but: Collection[str] = ()) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in flags if name not in but]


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


def check_flags_for_many(paths: list[Path], flags: Flags, name: str | None) -> None:
    lists = [path for path in paths if path.suffix != ".py"]
    if given := [*spelled(flags, but=FILE_FLAGS[:2] if lists else FILE_FLAGS), *["--name"] * (name is not None)]:
        what = f"{lists[0]}, which describes each problem itself" if lists else "several files"
        raise InputError(f"{given[0]} does not go with {what}")


def check_problem_file(path: Path) -> None:
    if path.suffix != ".py":
        raise InputError(f"{path} is no problem file, as emit needs: workloads and tables are for `tune`")


def other_operator(operands: list[str], flags: Flags, options: Mapping[str, Any]) -> BaseProblem | None:
    """The problem that --attention or --grouped names."""
    return problem_asked(lambda: list(map(parse_shape, operands)), flags, options)


def problem_of(operands: list[str], flags: Flags) -> tuple[Problem, Source]:
    if not (paths := files_among(operands)):
        if len(operands) != 2:
            given = f"only {operands[0][:80]!r}" if len(operands) == 1 else f"{len(operands)} operands"
            raise InputError(f"expected two shapes, such as 512x384 384x640, or an existing file, but got {given}")
        both, keywords = flags.get("dtype", "float32"), without_shorthands(flags)
        keywords.update(dtype=keywords.pop("dtype_a", both), dtype_b=flags.get("dtype_b", both))
        return Problem(parse_shape(operands[0]), parse_shape(operands[1]), **keywords), None
    check_problem_file(paths[0])
    if mixing := spelled(name for name in ("dtype_a", "dtype_b", "out_dtype") if name in flags):
        raise InputError(f"{mixing[0]} does not go with {operands[0]}: for a mixed product, give its two shapes")
    from gemmsmith.fusing.problem_file import read_problem_file  # it imports torch

    problem, source = read_problem_file(paths[0], **{name: flags[name] for name in FILE_FLAGS if name in flags})
    if isinstance(source, Program):
        if others := spelled(flags, but=FILE_FLAGS):
            raise InputError(
                f"{others[0]} does not go with {operands[0]}, which is more than one bare product or layer"
            )
        return problem, source
    for field in ("transpose_a", "transpose_b", "bias", "activation"):
        if (asked := flags.get(field)) and asked != getattr(problem, field):
            flag = spelled([field])[0] + ("" if asked is True else f" {asked}")
            raise InputError(f"{flag} contradicts {operands[0]}, which computes {problem} in {problem.arithmetic}")
    if "result" in flags:
        raise InputError(f"--result does not go with {operands[0]}, which computes {problem}")
    return replace(problem, dynamic=without_shorthands(flags)["dynamic"]), source
