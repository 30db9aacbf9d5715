"""A request for a whole program, and the ordinary requests that its parts pose."""

import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gemmsmith.artifact.destination import Destination
from gemmsmith.artifact.fusion import arithmetic_of, subject_of
from gemmsmith.artifact.manifest import source_hash
from gemmsmith.artifact.model import Model
from gemmsmith.artifact.program import Part, Program
from gemmsmith.protocol.config import Config
from gemmsmith.targets.device import Device
from gemmsmith.tuning.request import Request

Source = Model | Program | None  # what a problem came from: a file of one product, a whole program, or two shapes


@dataclass(frozen=True, kw_only=True)
class PartRequest(Request):
    made_by: str  # no command names a part by itself, so it records its program's

    def command(self, verb: str, device: Device) -> str:
        return self.made_by


@dataclass(frozen=True, kw_only=True)
class ProgramRequest(Request):
    """`problem` is the first part's. The options hold for every part, but `seconds` is for all together.

    `family` is for the parts of the first one's operator.
    """

    program: Program = field(hash=False)

    def destination(self, device: Device) -> Destination:
        return Destination(self.out, self.name or default_name(self.program, device.arch))

    def part(self, part: Part, out: Path, command: str) -> Request:
        changes: dict[str, Any] = {"problem": part.problem, "name": part.name, "out": out, "force": False}
        changes["family"] = self.family if part.problem.op == self.problem.op else None
        return PartRequest(**options_of(self) | changes, made_by=command)

    def searches(self, device: Device) -> list[Request]:
        """Parts are tuned where a run that was interrupted finds them again."""
        out, command = self.destination(device).partial / "parts", self.command("tune", device)
        return [self.part(part, out, command) for part in self.program.on(device).parts]

    def candidates(self, device: Device) -> dict[str, dict[Config, float]]:
        return {
            f"{search.name}/{role}": estimates
            for search in self.searches(device)
            for role, estimates in search.candidates(device).items()
        }

    def kind_options(self) -> dict[str, object]:
        problems = [part.problem for part in self.program.parts]
        dtypes = {problem.dtype for problem in problems}
        return {
            "dtype": dtypes.pop() if len(dtypes) == 1 and "float32" not in dtypes else None,
            "precision": next((problem.precision for problem in problems if problem.precision != "full"), None),
            "dynamic_rows": any(problem.dynamic for problem in problems) or None,
        }

    def problem_words(self) -> list[str]:
        words = [self.program.origin]
        for name, value in self.kind_options().items():
            words += [] if value is None else [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
        return words

    def command(self, verb: str, device: Device) -> str:
        """For a function, which no command line can name, the call."""
        if self.program.origin.endswith(".py"):
            return super().command(verb, device)
        options = self.kind_options() | {"dtype": None, "backward": None if self.backward else False}
        options |= {"name": self.name, "family": self.family, "device": device.kind}
        options |= {"trials": self.trial_limit(device), "seconds": self.seconds, "seed": self.seed}
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items() if value is not None)
        return f"gemmsmith.fuse({self.program.origin}, *examples, {keywords})"


def options_of(request: Request) -> dict[str, Any]:
    return {one.name: getattr(request, one.name) for one in fields(Request)}


def coming_from(source: Source, request: Request) -> Request:
    if isinstance(source, Program):
        return ProgramRequest(**options_of(request), program=source)
    return replace(request, model=source)


def default_name(program: Program, arch: str) -> str:
    """The digest tells apart functions of one name, and all the sizes that the name leaves out."""
    stem = "_".join(re.findall("[A-Za-z0-9]+", program.origin.removesuffix(".py").rpartition("/")[2]))[:60]
    first = next(word for word in program.parts[0].problem.arguments() if not word.startswith("-"))[:60]
    digest = source_hash(repr(subject_of(program)))[:8]
    return "_".join(filter(None, ["fused", stem, first, *arithmetic_of(program), digest, arch]))
