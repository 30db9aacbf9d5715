"""Renders a folder's sources again from its winners' configs, so that it gains today's fixes without a new search."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gemmsmith.artifact.destination import Destination
from gemmsmith.artifact.fusion import Fusion, fusion_sources
from gemmsmith.artifact.kinds import Record, records_in
from gemmsmith.artifact.library import Library
from gemmsmith.artifact.manifest import FORMAT, REPORT, Manifest, edited_sources, read_source, source_hash
from gemmsmith.artifact.sources import folder_sources, library_sources, recorded_config, recorded_configs
from gemmsmith.artifact.trials import TRIALS
from gemmsmith.errors import InputError
from gemmsmith.runtime.code import LOCAL_INCLUDE

EDITED = "it was edited, and --force replaces it"


@dataclass(frozen=True)
class Upgrade:
    changed: bool
    kept: dict[str, str] = field(default_factory=dict)  # the files that stay as they were, and why


class NewContents(NamedTuple):
    """What one folder, or one part of it, is to hold."""

    record: Record
    sources: dict[str, str]
    outcome: Upgrade


def upgrade(folder: Path, force: bool = False, finish: Callable[[Path], object] = lambda _: None) -> Upgrade:
    """Replaces `folder` whole or not at all. `finish` gets the new folder first, if the old one had a report."""
    if not (outcome := planned(folder, force)[1]).changed:
        return outcome
    home = folder.resolve()
    destination = Destination(home.parent, home.name, existing=True)
    destination.check_writable()
    with destination.claim():
        plans, outcome = planned(folder, force)  # a tune may have replaced it meanwhile
        destination.stage({str(at / name): text for at, plan in plans.items() for name, text in plan.sources.items()})
        for within, plan in reversed(plans.items()):  # a folder's report reads its parts
            old, new = folder / within, destination.staged / within
            for name in (*plan.outcome.kept, TRIALS):
                if (old / name).is_file():
                    shutil.copy2(old / name, new / name)
            plan.record.write(new)
            if (old / REPORT).exists():
                finish(new)
        destination.publish()
    return outcome


def planned(folder: Path, force: bool) -> tuple[dict[Path, NewContents], Upgrade]:
    """By path within the folder, and what that comes to."""
    plans = {home.relative_to(folder): plan_any(record, home, force) for home, record in records_in(folder).items()}
    kept = {str(within / name): why for within, plan in plans.items() for name, why in plan.outcome.kept.items()}
    return plans, Upgrade(any(plan.outcome.changed for plan in plans.values()), kept)


def plan_any(old: Record, folder: Path, force: bool) -> NewContents:
    if not old.command.isprintable():
        raise InputError(f"{folder} has a damaged manifest: its command is not one line of text")
    if isinstance(old, Manifest):
        return plan_module(old, folder, force)
    return plan_library(old, folder, force) if isinstance(old, Library) else plan_fusion(old, folder, force)


def plan_library(old: Library, folder: Path, force: bool) -> NewContents:
    """Its kernels share their headers, so all are rendered again or none."""
    for member in old.entries:
        config = recorded_config(member.spec, member.family, member.knobs, old.device)
        if isinstance(config, str) or any(config.violations(member.spec.real, old.device)):
            raise InputError(f"{folder} is left as it is, since {member.source} is no longer allowed: tune it again")
    sources = library_sources(old.entries, old.device, old.command)
    hashes = {name: source_hash(text) for name, text in sources.items()}
    differing = old.edited_sources(folder)
    kept = {name: EDITED for name in differing if (folder / name).is_file() and not force}
    if kept and hashes != old.sources:
        raise InputError(f"{folder} is left as it is, since the rest must match {next(iter(kept))}: {EDITED}")
    new = replace(old, format=FORMAT, quirks=(), sources=hashes, upgraded=old.upgraded or hashes != old.sources)
    return NewContents(new, sources, Upgrade(new != old or not set(differing) <= set(kept), kept))


def plan_fusion(old: Fusion, folder: Path, force: bool) -> NewContents:
    sources = fusion_sources(old.program, old.device, old.command)
    differing = edited_sources(folder, old.sources)
    kept = {name: EDITED for name in differing if (folder / name).is_file() and not force}
    hashes = {name: old.sources[name] if name in kept else source_hash(text) for name, text in sources.items()}
    changed = hashes != old.sources or bool(old.quirks) or not set(differing) <= set(kept)
    return NewContents(replace(old, format=FORMAT, quirks=(), sources=hashes), sources, Upgrade(changed, kept))


def plan_module(old: Manifest, folder: Path, force: bool) -> NewContents:
    configs, obstacles = recorded_configs(old)
    for role in list(configs):
        if violation := next(configs[role].violations(old.problem.spec(role).real, old.device), None):
            obstacles[role] = f"its config is no longer allowed ({violation})"
            del configs[role]
    by_role = {role: configs.get(role) for role in old.kernels}
    sources = folder_sources(old.problem, old.device, by_role, old.command, old.model)

    stranded = {role + old.device.suffix: f"{why}, so tune it again" for role, why in obstacles.items()}
    differing = old.edited_sources(folder)
    edited = {name: EDITED for name in differing if (folder / name).is_file()}
    kept = ({} if force else edited) | stranded
    if lost := [name for name in stranded if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {lost[0]}, and {stranded[lost[0]]}")
    hashes = {name: source_hash(text) for name, text in sources.items()}
    changing = [name for name in hashes if hashes[name] != old.sources.get(name)]

    # A kernel with no headers stands alone. Any other file works only with the neighbours that it was written with.
    for name, why in kept.items():
        alone = name.endswith(old.device.suffix) and not LOCAL_INCLUDE.search(read_source(folder / name))
        if not alone and any(is_python(other) == is_python(name) for other in changing):
            raise InputError(f"{folder} is left as it is, since the rest must match {name}: {why}")
    hashes |= {name: old.sources[name] for name in kept}
    if hashes == old.sources and not old.quirks and set(differing) <= set(kept):
        return NewContents(old, sources, Upgrade(False, kept))
    other_code = any(not is_python(name) for name in changing)
    warnings = dict.fromkeys([*old.warnings, *(f"{name} was not upgraded: {why}" for name, why in stranded.items())])
    upgraded = old.upgraded or (old.measured and other_code)
    new = replace(old, format=FORMAT, quirks=(), sources=hashes, warnings=tuple(warnings), upgraded=upgraded)
    return NewContents(new, sources, Upgrade(True, kept))


def is_python(name: str) -> bool:
    return name.endswith(".py")


def restore_interrupted(roots: Iterable[Path]) -> None:
    """Puts back each folder at or under `roots` that a kill caught between the two renames of a swap."""
    for root in map(Path.resolve, roots):
        for previous in [root.parent / f".{root.name}.partial" / "previous", *root.glob("**/.*.partial/previous")]:
            if previous.is_dir():
                name = previous.parent.name.removeprefix(".").removesuffix(".partial")
                with Destination(previous.parents[1], name, existing=True).claim():
                    pass
