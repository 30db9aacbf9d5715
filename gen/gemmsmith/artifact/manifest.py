"""manifest.json: what a folder holds, how it was made, and what was measured."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from gemmsmith.artifact.measurement import Accuracy, Ceilings, Speed
from gemmsmith.artifact.model import Model
from gemmsmith.artifact.records import read_versioned
from gemmsmith.errors import InputError
from gemmsmith.protocol.operator import BaseProblem, BaseSpec
from gemmsmith.targets.device import Device

FORMAT = 3  # of every kind of folder. records.py reads the earlier ones
MANIFEST = "manifest.json"
REPORT = "report.html"
MOST_BYTES = 8 << 20
SHARED_SOURCE = re.compile(r"\w+/\w+\.\w+")  # such as runtime/plan.py or include/ptx.cuh
KINDS = {
    "module": "the module of one problem",
    "library": "a library for any shape, which gemmsmith.use and `run` serve",
    "fused": "a fused function",
}


class BaseRecord:
    """What the manifests of all kinds of folder share. Each kind is a dataclass with these fields, among others."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    stored_first: ClassVar[tuple[str, ...]] = ("format",)  # attributes, which need not be fields

    device: Device
    sources: dict[str, str]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|sm_[0-9]{2,3}a?", self.device.arch):
            raise ValueError(f"device.arch cannot be {self.device.arch[:40]!r}")

    def as_json(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in self.stored_first} | asdict(self)
        del fields["quirks"]
        return fields

    def write(self, folder: Path) -> None:
        text = json.dumps(self.as_json(), indent=1, allow_nan=False)
        text = re.sub(r"\[\n[-+.,\de\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)  # one line each
        (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    def edited_sources(self, folder: Path) -> list[str]:
        return edited_sources(folder, self.sources)


Kind = TypeVar("Kind", bound=BaseRecord)


@dataclass(frozen=True)
class Environment:
    gemmsmith: str
    python: str
    torch: str = ""  # these four are empty in an unmeasured folder
    driver: str = ""
    compiler: str = ""
    flags: str = ""


@dataclass(frozen=True)
class Winner:
    family: str
    knobs: dict[str, int]
    workspace_bytes: int
    smem_bytes: int
    registers: int | None = None
    accuracy: Accuracy | None = None
    speed: Speed | None = None
    # Calls around the tuned one at which it beat torch, one after another. Each has a number for each run-time size.
    faster_sizes: tuple[int, ...] = ()

    def faster_bounds(self, spec: BaseSpec) -> tuple[tuple[str, int, int], ...]:
        """Each run-time size, with its least and greatest value among those calls."""
        along = {axis: self.faster_sizes[place :: len(spec.ranges)] for place, axis in enumerate(spec.ranges)}
        return tuple((axis, min(sizes, default=1), max(sizes, default=0)) for axis, sizes in along.items())

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True)
class Manifest(BaseRecord):
    name: str
    command: str
    problem: BaseProblem
    device: Device
    environment: Environment
    seed: int
    measured: bool
    kernels: dict[str, Winner]  # by role
    sources: dict[str, str]  # by file name: source_hash of its text
    model: Model | None = None  # where the problem came from a file
    ceilings: Ceilings | None = None
    warnings: tuple[str, ...] = ()
    format: int = FORMAT
    quirks: tuple[str, ...] = ()  # see records.py. They follow from the format, and are not stored
    upgraded: bool = False  # the kernels were rendered again after they were measured

    kind: ClassVar[str] = "module"
    parts: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if "forward" not in self.kernels or not set(self.kernels) <= set(self.problem.roles):
            raise ValueError(f"kernels must hold forward, and may hold {' and '.join(self.problem.roles[1:])}")
        if self.measured and not all(winner.speed and winner.accuracy for winner in self.kernels.values()):
            raise ValueError("a measured kernel lacks its measurements")
        super().__post_init__()
        kernels = [*self.kernels, *self.problem.untuned]
        expected = {"__init__.py", *(name + self.device.suffix for name in kernels)}
        if {name for name in self.sources if not SHARED_SOURCE.fullmatch(name)} != expected:
            raise ValueError(f"sources must list {', '.join(sorted(expected))}, and else only what those need")

    @property
    def subject(self) -> object:
        return self.problem

    @property
    def title(self) -> str:
        return " ".join(self.problem.arguments())

    def spec_of(self, name: str) -> BaseSpec:
        """Of the kernel at this path, without its suffix."""
        return self.problem.spec(name) if name in self.kernels else self.problem.untuned_spec(name)


def edited_sources(folder: Path, hashes: dict[str, str]) -> list[str]:
    """The sources that are gone or no longer match their hashes."""
    return [
        name
        for name, recorded in hashes.items()
        if not (folder / name).is_file() or source_hash(read_source(folder / name)) != recorded
    ]


def read_source(path: Path) -> str:
    """The text, whatever line ends or byte order mark a checkout gave it."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def source_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def manifest_path(folder: Path) -> Path:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a tuned folder: it has no {MANIFEST}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is damaged: it is larger than {MOST_BYTES >> 20} MiB")
    return path


def kind_of(folder: Path) -> str:
    """A module's manifest names no kind. Nor does one that cannot be read, so that read_manifest says why."""
    try:
        content = manifest_path(folder).read_bytes()
        return str(json.loads(content)["kind"]) if b'"kind"' in content else Manifest.kind
    except (InputError, OSError, ValueError, RecursionError, LookupError, TypeError):
        return Manifest.kind


def read_kind(folder: Path, record: type[Kind]) -> Kind:
    """Raises InputError unless the folder is of that kind."""
    if (kind := kind_of(folder)) not in KINDS:
        raise InputError(f"{folder} is of a kind that this gemmsmith does not know, {kind[:40]!r}: upgrade gemmsmith")
    if kind != record.kind:
        raise InputError(f"{folder} is {KINDS[kind]}, and not {KINDS[record.kind]}")
    return read_versioned(manifest_path(folder), record, FORMAT, "damaged")


def read_manifest(folder: Path) -> Manifest:
    return read_kind(folder, Manifest)
