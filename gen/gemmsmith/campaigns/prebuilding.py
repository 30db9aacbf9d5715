"""Fills the cache with all that some folders, the shipped libraries and `use` can need. It asks for no device."""

import platform
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gemmsmith.artifact.kinds import Record, records_in
from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import Manifest
from gemmsmith.artifact.records import PRIVATE_CACHE_KEYS
from gemmsmith.artifact.sources import native_build_of
from gemmsmith.codegen.build import read_build, require_compiler
from gemmsmith.errors import InputError
from gemmsmith.runtime import cache
from gemmsmith.runtime.cache_location import writable_cache
from gemmsmith.runtime.code import read_code
from gemmsmith.runtime.native_build import NATIVE_SOURCE, python_headers
from gemmsmith.runtime.toolchain import CPU_LEVELS, PORTABLE_PTX, compiler_flags, instruction_set
from gemmsmith.serving.builds import BuildJob, all_builds, builds_of, recorded_builds
from gemmsmith.serving.workload import read_workload


class NeededBuild(NamedTuple):
    build: BuildJob
    origin: str  # a file, or else what it is for
    private_key: bool = False  # see PRIVATE_CACHE_KEYS


@dataclass
class BuildSummary:
    cache: Path
    architectures: list[str] = field(default_factory=list)
    libraries: int = 0  # that the cache now holds for these needs
    compiled: int = 0  # of those, in this run
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    status: int = 0

    def fail(self, text: str, status: int) -> None:
        self.failures.append(text)
        self.status = max(self.status, status)


def targets(arch: str, asked: Sequence[str], portable: bool) -> list[str]:
    """What a source that was made for `arch` is compiled for. Every machine has a CPU, whichever GPUs are asked for."""
    if arch == "cpu":
        return ["cpu", *(level for level, needs in CPU_LEVELS.items() if platform.machine() == "x86_64" or not needs)]
    gpus = [other for other in asked or [arch] if other != "cpu"]
    return [*gpus, PORTABLE_PTX] if portable and gpus else [arch] * (arch in gpus)


def folder_needs(folder: Path, asked: Sequence[str]) -> tuple[str, list[NeededBuild]]:
    """Its architecture, and every build that its module or `use` may ask for."""
    records = records_in(folder)
    return records[folder].device.arch, [need for home in records for need in record_needs(records[home], home, asked)]


def record_needs(record: Record, folder: Path, asked: Sequence[str]) -> list[NeededBuild]:
    device, private = record.device, PRIVATE_CACHE_KEYS in record.quirks
    specs = {member.source: member.spec for member in record.entries} if isinstance(record, Library) else {}
    if isinstance(record, Manifest):
        names = (name for name in record.sources if name.endswith(device.suffix))
        specs = {name: record.spec_of(name.removesuffix(device.suffix)) for name in names}
    return [
        NeededBuild(BuildJob(code, target), str(folder / name), private)
        for name, spec in specs.items()
        for code in builds_of(spec, read_code(folder / name))
        for target in targets(
            device.arch, asked, isinstance(record, Manifest) and Path(name).stem in record.problem.untuned
        )
        if not (private and target in (*CPU_LEVELS, PORTABLE_PTX))
    ]


def native_needs(folder: Path) -> list[NeededBuild]:
    """Folders of one release all have the same."""
    homes = {home: record.quirks for home, record in records_in(folder).items() if NATIVE_SOURCE in record.sources}
    return [NeededBuild(BuildJob(*native_build_of(home, homes[home])), str(home / NATIVE_SOURCE)) for home in homes]


def prebuild(
    folders: Sequence[Path],
    asked: Sequence[str],
    jobs: int | None,
    progress: Callable[[str, int, int], None],
    workloads: Sequence[Path] = (),
) -> BuildSummary:
    """`asked` holds the architectures that are wanted; if it is empty, those of the folders.

    A library of attention has too many variants to build them all, so `workloads` say which others will be needed.
    """
    calls = [usage.product for path in workloads for usage in read_workload(path).products]
    outcome, needs, found, intact = BuildSummary(writable_cache()), list[NeededBuild](), set[str](), list[Path]()
    for folder in folders:
        try:
            (arch, more), native = folder_needs(folder, asked), native_needs(folder)
        except (InputError, OSError, UnicodeError) as error:
            outcome.fail(str(error) if isinstance(error, InputError) else f"{folder} is damaged: {error}", 2)
            continue
        found.add(arch)
        intact.append(folder)
        needs += more + (native if python_headers() else [])
        if native and not python_headers():
            outcome.warnings.append("modules will be slower to call without Python's headers: install python3-dev")
        if not targets(arch, asked, False):
            outcome.warnings.append(f"{folder} is for {arch}, which --arch leaves out, so its winners are not built")
        if any(need.private_key for need in more):
            outcome.warnings.append(f"{folder} needs `gemmsmith upgrade` to run from another user's or CPU's cache")

    hook, *shipped = all_builds([])
    wanted = asked or (found if folders else {build.arch for build in shipped})
    needs.append(NeededBuild(hook, "the native part of `use`"))
    needs += [NeededBuild(build, "the shipped library") for build in shipped if build.arch in wanted]
    for build in recorded_builds(intact, calls) if calls else ():
        if build.arch in (*wanted, "cpu"):
            needs += [
                NeededBuild(build._replace(arch=x), "a recorded call's kernel") for x in targets(build.arch, (), False)
            ]
    outcome.architectures = sorted(wanted)

    groups: dict[tuple[str, tuple[str, ...]], list[NeededBuild]] = defaultdict(list)
    for need in needs:
        groups[need.build.arch, need.build.flags].append(need)
    for (arch, flags), group in groups.items():
        try:
            fill(group, arch, flags, jobs, partial(progress, arch), outcome)
        except InputError as error:
            outcome.fail(str(error), 2)
    outcome.warnings, outcome.failures = list(dict.fromkeys(outcome.warnings)), list(dict.fromkeys(outcome.failures))
    return outcome


def fill(
    needs: list[NeededBuild],
    arch: str,
    flags: tuple[str, ...],
    jobs: int | None,
    progress: cache.Progress,
    outcome: BuildSummary,
) -> None:
    compiler = require_compiler(arch)
    before = set(outcome.cache.glob("[0-9a-f]*/*/*.so"))  # the folders of running builds may vanish meanwhile
    results = cache.build_into(outcome.cache, [need.build.code for need in needs], arch, flags, jobs, progress)
    for need, result in zip(needs, results, strict=True):
        remark = " ".join(read_build(result).error.split())
        if isinstance(result, str):
            outcome.fail(f"{need.origin} does not compile for {arch}: {remark}", 1)
            continue
        share(result)
        if remark:
            outcome.warnings.append(f"{need.origin} will run slowly, as {compiler.version} built it: {remark[:160]}")
        if need.private_key:
            key = repr([need.build.code, compiler_flags(arch), instruction_set() if arch == "cpu" else arch])
            share(cache.store(outcome.cache / cache.digest(key.encode()), compiler, arch, result.read_bytes()))
    libraries = {result for result in results if isinstance(result, Path)}
    outcome.libraries += len(libraries)
    outcome.compiled += len(libraries - before)


def share(library: Path) -> None:
    """An image is built by one user and run by another."""
    for path in (library, *library.parents[:3]):
        path.chmod(stat.S_IMODE(path.stat().st_mode) | (0o055 if path.is_dir() else 0o044))
