"""The one Jinja environment."""

import hashlib
import inspect
import posixpath
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from gemmsmith.protocol.config import Config
from gemmsmith.protocol.operator import DEFAULT_OPERATOR, BaseSpec, operator_named, operators
from gemmsmith.runtime.code import joined
from gemmsmith.runtime.entry_points import ALIGNMENT_BYTES, OVERWRITTEN
from gemmsmith.targets.device import Device

TEMPLATES = Path(__file__).parents[1] / "templates"

ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    autoescape=jinja2.select_autoescape(["html.j2"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
ENVIRONMENT.filters["cpp"] = lambda value: str(value).lower() if isinstance(value, bool) else value
ENVIRONMENT.filters["python"] = repr
ENVIRONMENT.globals.update(ALIGNMENT_BYTES=ALIGNMENT_BYTES, OVERWRITTEN=OVERWRITTEN)


def render(template: str, /, **values: Any) -> str:
    operators()  # they add filters of their own
    return ENVIRONMENT.get_template(template).render(values)


def readable_source(spec: BaseSpec, config: Config, device: Device, command: str) -> str:
    """As it is saved, beside the files that `headers` gives."""
    values = spec.template_values(config, device)
    return render(config.template, spec=spec.real, config=config, device=device, command=command, **values)


def header(name: str, op: str = DEFAULT_OPERATOR) -> str:
    """By its path in a folder. It lies there under templates/, or else under an operator's folder in it."""
    for home in ("", *homes_of(op)):
        if (path := TEMPLATES / home / name).exists():
            return path.read_text(encoding="utf-8")
    return render(f"{homes_of(op)[-1]}/{name}.j2")


def homes_of(op: str) -> tuple[str, ...]:
    return op, *operator_named(op).builds_on


def headers(sources: Mapping[str, str], op: str) -> dict[str, str]:
    """Those that the readable `sources` need. Both are by path."""
    needed: dict[str, str] = {}
    for path, source in sources.items():
        joined(source, posixpath.dirname(path), lambda name: needed.setdefault(name, header(name, op)), set())
    return dict(sorted(needed.items()))


def kernel_source(spec: BaseSpec, config: Config, device: Device, command: str) -> str:
    """As it is compiled."""
    return joined(readable_source(spec, config, device, command), "", partial(header, op=spec.op), set())


def general_source(forward: BaseSpec, device: Device, command: str) -> str | None:
    return kernel_source(*general, device, command) if (general := forward.general(device)) else None


def kernel_recipe(op: str, device_kind: str) -> str:
    """Changes with a kernel's templates and a family's rules, and so whenever a config could mean another kernel."""
    others = {"module", "cpu", "cuda"} - {device_kind}
    files = {path for home in ("include", "parts", *homes_of(op)) for path in (TEMPLATES / home).rglob("*.*")}
    files = {path for path in files if others.isdisjoint(path.relative_to(TEMPLATES).parts)}
    for family in (one for home in homes_of(op) for one in operator_named(home).families.values()):
        files.update(Path(inspect.getfile(family)).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
