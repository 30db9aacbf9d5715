"""The one Jinja environment."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from gemmsmith.codegen.paste import paste
from gemmsmith.ops.matmul import expressions
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.ops.matmul.families import general_config
from gemmsmith.ops.matmul.runtime import convention
from gemmsmith.ops.matmul.runtime.selector import Strides
from gemmsmith.ops.matmul.spec import AXES, KernelSpec
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.code import joined
from gemmsmith.runtime.entry_points import ALIGNMENT_BYTES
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
for spelling in ("cpp_value", "cpp_step", "python_value", "python_step", "python_primitive"):
    ENVIRONMENT.filters[spelling] = getattr(expressions, spelling)
ENVIRONMENT.globals.update(paste=paste, ACTIVATIONS=ACTIVATIONS, CPP_TYPES=expressions.CPP_TYPES)


def render(template: str, /, **values: Any) -> str:
    return ENVIRONMENT.get_template(template).render(values)


def readable_source(spec: KernelSpec, config: Config, device: Device, command: str) -> str:
    """As it is saved: beside a folder include/, which `headers` fills."""
    at_run_time, shape = config.run_time_axes(spec.real, device), spec.shape

    def stride(*axes: str, strides: Strides = "dense") -> int | str:
        known = strides == "dense" and not set(axes) & set(spec.ranges)
        return math.prod(getattr(shape, axis) for axis in axes) << spec.real.embedded if known else "kAny"

    def step(several: bool, *axes: str, strides: Strides = "dense") -> int | str:
        return stride(*axes, strides=strides) if several or not spec.batch.fixed else 0

    return render(
        config.template,
        asked=spec,
        spec=spec.real,
        config=config,
        device=device,
        command=command,
        sizes={f"k{x.capitalize()}": "kAny" if x in at_run_time else getattr(spec.real.shape, x) for x in AXES},
        row_strides={
            "kLda": stride("m" if shape.transpose_a else "k", strides=spec.a.strides),
            "kLdb": stride("k" if shape.transpose_b else "n", strides=spec.b.strides),
            "kLdc": stride("n"),
        },
        matrix_strides={
            "kAStep": step(shape.a_count > 1, "m", "k", strides=spec.a.strides),
            "kBStep": step(shape.b_count > 1, "k", "n", strides=spec.b.strides),
            "kCStep": step(shape.batch > 1, "m", "n"),
        },
    )


def backward_source(spec: KernelSpec, device: Device, command: str) -> str:
    """The derivative of the spec's chain, as it is saved."""
    return render("matmul/common/backward.j2", epilogue=spec.epilogue, dtype=spec.dtype, device=device, command=command)


def call_header() -> str:
    return render("matmul/common/call.h.j2", convention=convention, ALIGNMENT_BYTES=ALIGNMENT_BYTES)


def header(name: str) -> str:
    """By its path in a folder, such as include/tiles.cuh."""
    path = TEMPLATES / name if (TEMPLATES / name).exists() else TEMPLATES / "matmul" / name
    return call_header() if name == "include/call.h" else path.read_text(encoding="utf-8")


def headers(sources: Iterable[str]) -> dict[str, str]:
    """Those that the readable `sources` need, by path."""
    needed: dict[str, str] = {}
    for source in sources:
        joined(source, "", lambda name: needed.setdefault(name, header(name)), set())
    return dict(sorted(needed.items()))


def kernel_source(spec: KernelSpec, config: Config, device: Device, command: str) -> str:
    """As it is compiled."""
    return joined(readable_source(spec, config, device, command), "", header, set())


def general_spec(forward: KernelSpec) -> KernelSpec:
    """For all other sizes, layouts and GPUs. It works in float32, which holds every real dtype's values."""
    return KernelSpec.for_any_shape(forward.dtype if forward.real.embedded else "float32", "full", forward.epilogue)


def general_source(forward: KernelSpec, device: Device, command: str) -> str:
    return kernel_source(general_spec(forward), general_config(device), device, command)


def kernel_recipe(device_kind: str) -> str:
    """Changes whenever a template or a family's rules do, and so whenever a config could mean another kernel."""
    files = [
        path
        for folder in ("include", "matmul/common", "matmul/include", f"matmul/{device_kind}")
        for path in (TEMPLATES / folder).rglob("*.*")
    ]
    files += (Path(__file__).parents[1] / "ops/matmul/families").glob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
