"""A fused folder: a program's code around one ordinary folder for each of its parts."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from gemmsmith.artifact.manifest import FORMAT, MANIFEST, BaseRecord, Environment, Manifest, read_kind, read_manifest
from gemmsmith.artifact.measurement import Agreement, Contest
from gemmsmith.artifact.migration import MENDED
from gemmsmith.artifact.program import Program, in_order
from gemmsmith.codegen.paste import copied
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import arithmetic_name
from gemmsmith.targets.device import Device

REFERENCE, GUARDS = "reference.py", "guards.py"


@dataclass(frozen=True)
class Fusion(BaseRecord):
    name: str
    command: str
    program: Program
    device: Device
    environment: Environment
    seed: int
    sources: dict[str, str]  # by file name: source_hash of its text. Each part lists its own
    agreements: tuple[Agreement, ...] = ()
    contest: Contest | None = None
    warnings: tuple[str, ...] = ()
    format: int = FORMAT
    quirks: tuple[str, ...] = ()  # see records.py. They follow from the format, and are not stored

    kind: ClassVar[str] = "fused"
    stored_first: ClassVar[tuple[str, ...]] = ("format", "kind", "parts")

    def __post_init__(self) -> None:
        if not self.parts or len(set(self.parts)) < len(self.parts):
            raise ValueError("a program needs parts, each with a name of its own")
        if strays := [name for name in self.parts if not re.fullmatch("[a-z]{1,20}_[0-9]{1,6}", name)]:
            raise ValueError(f"a part cannot be named {strays[0][:40]!r}")
        if set(self.sources) - {GUARDS} != {"__init__.py", REFERENCE}:
            raise ValueError(f"sources must list __init__.py and {REFERENCE}")
        if not (self.command.isprintable() and self.program.origin.isprintable()):
            raise ValueError("the command and the origin must each be one line of text")
        super().__post_init__()
        if self.measured and not self.agreements:
            raise ValueError("a measured program lacks its check")

    @property
    def measured(self) -> bool:
        return self.contest is not None

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.program.parts)

    @property
    def subject(self) -> object:
        return subject_of(self.program)

    @property
    def title(self) -> str:
        return title_of(self.program)

    def manifests(self, folder: Path) -> dict[str, Manifest]:
        """The parts', by name."""
        return {name: self.manifest(folder, name) for name in self.parts}

    def manifest(self, folder: Path, name: str) -> Manifest:
        manifest, part = read_manifest(folder / name), self.program.parts[self.parts.index(name)]
        if (manifest.problem, manifest.device.arch) != (part.problem, self.device.arch):
            raise InputError(f"{folder} is damaged: {name} holds another problem than its program calls for")
        return manifest

    def edited_sources(self, folder: Path) -> list[str]:
        edited = super().edited_sources(folder)
        for name in self.parts:
            try:
                inner = self.manifest(folder, name).edited_sources(folder / name)
            except InputError:
                inner = [MANIFEST]
            edited += [f"{name}/{file}" for file in inner]
        return edited


def subject_of(program: Program) -> Program:
    """A function or a file stays the same problem under another name, and on another device."""
    parts = in_order([*program.parts, *(part for part, _ in program.declined)])
    return replace(program, origin="", parts=parts, declined=())


def is_traced_again(old: object, new: object) -> bool:
    """Whether `new` may be the function of a folder that an earlier gemmsmith made, which wrote it in other words."""
    if not (isinstance(old, Program) and isinstance(new, Program) and old.code.startswith(MENDED)):
        return False
    return [part.problem for part in old.parts] == [part.problem for part in new.parts]


def arithmetic_of(program: Program) -> list[str]:
    return list(dict.fromkeys(arithmetic_name(part.problem.dtype, part.problem.precision) for part in program.parts))


def contents_of(program: Program) -> str:
    """Such as "2 products and 1 attention"."""
    calls = Counter[str]()
    for part in program.parts:
        calls[part.noun] += part.calls
    return " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in calls.items())


def title_of(program: Program) -> str:
    dynamic = any(part.problem.dynamic for part in program.parts)
    return f"{program.origin}: {contents_of(program)} in {' and '.join(arithmetic_of(program))}{', any m' * dynamic}"


def fusion_sources(program: Program, device: Device, command: str) -> dict[str, str]:
    templates = {"__init__.py": "module/fused.py.j2", REFERENCE: "module/fused_reference.py.j2"}
    values = {"program": program, "contents": contents_of(program), "device": device, "command": command}
    sources = {name: render(file, **values) for name, file in templates.items()}
    return sources | copied("from .guards import Guards")


def read_fusion(folder: Path) -> Fusion:
    return read_kind(folder, Fusion)
