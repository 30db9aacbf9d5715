"""The one Jinja environment."""

import hashlib
from pathlib import Path
from typing import Any

import jinja2

from gemmsmith.codegen.paste import paste
from gemmsmith.families import general_config
from gemmsmith.families.base import Config
from gemmsmith.spec.epilogue import ACTIVATIONS
from gemmsmith.spec.kernel import KernelSpec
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
ENVIRONMENT.globals.update(paste=paste, ACTIVATIONS=ACTIVATIONS)


def render(template: str, /, **values: Any) -> str:
    return ENVIRONMENT.get_template(template).render(values)


def kernel_source(spec: KernelSpec, config: Config, device: Device, command: str, general: bool = False) -> str:
    values = {
        "gemm": template_view(spec),
        "config": config,
        "device": device,
        "command": command,
        "general": general,
        "smem_bytes": config.smem_bytes(spec),
        "workspace_bytes": config.workspace_bytes(spec, device),
        "runtime_sizes": ("batch", "m", "n", "k") if general else spec.ranges,
    }
    return render(config.template, **values | config.derived(spec, device))


def template_view(spec: KernelSpec) -> "TemplateView":
    return TemplateView(spec)


class TemplateView:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.fused, self.dynamic = spec, bool(spec.epilogue), "".join(spec.ranges[:1])

    def __getattr__(self, name: str) -> Any:
        return getattr(next((x for x in (self.spec.shape, self.spec.epilogue) if hasattr(x, name)), self.spec), name)

    def __str__(self) -> str:
        return str(self.spec)


def general_source(forward: KernelSpec, device: Device, command: str) -> str:
    """The kernel for all other sizes, layouts and GPUs. It works in float32, which holds every dtype's values."""
    spec = KernelSpec.of(1, 1, 1, bias=forward.epilogue.bias, activation=forward.epilogue.activation)
    return kernel_source(spec, general_config(device), device, command, general=True)


def kernel_recipe(device_kind: str) -> str:
    """Changes whenever a template or a family's rules do, and so whenever a config could mean another kernel."""
    files = [path for folder in ("common", device_kind) for path in (TEMPLATES / folder).rglob("*.j2")]
    files += (Path(__file__).parents[1] / "families").glob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
