"""The one Jinja environment."""

import hashlib
from pathlib import Path
from typing import Any

import jinja2

from gemmsmith.codegen.paste import paste
from gemmsmith.families import general_config
from gemmsmith.families.base import Config
from gemmsmith.spec.problem import Gemm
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
ENVIRONMENT.filters["cpp"] = lambda value: str(value).lower()
ENVIRONMENT.filters["python"] = repr
ENVIRONMENT.globals["paste"] = paste


def render(template: str, /, **values: Any) -> str:
    return ENVIRONMENT.get_template(template).render(values)


def kernel_source(gemm: Gemm, config: Config, device: Device, command: str, general: bool = False) -> str:
    values = {
        "gemm": gemm,
        "config": config,
        "device": device,
        "command": command,
        "general": general,
        "smem_bytes": config.smem_bytes(gemm),
        "workspace_bytes": config.workspace_bytes(gemm, device),
        "runtime_sizes": ("batch", "m", "n", "k") if general else (gemm.dynamic,),
    }
    return render(config.template, **values | config.derived(gemm, device))


def general_source(forward: Gemm, device: Device, command: str) -> str:
    """The kernel for all other sizes, layouts and GPUs. It works in float32, which holds every dtype's values."""
    gemm = Gemm(1, 1, 1, bias=forward.bias, activation=forward.activation)
    return kernel_source(gemm, general_config(device), device, command, general=True)


def kernel_recipe(device_kind: str) -> str:
    """Changes whenever a template or a family's rules do, and so whenever a config could mean another kernel."""
    files = [path for folder in ("common", device_kind) for path in (TEMPLATES / folder).rglob("*.j2")]
    files += (Path(__file__).parents[1] / "families").glob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
