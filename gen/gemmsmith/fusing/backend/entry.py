"""The backend that pyproject.toml registers with torch."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table

from gemmsmith.errors import InputError
from gemmsmith.fusing.backend import encoder, experts, explanation, patches
from gemmsmith.fusing.backend.inductor_pass import InductorPass, code_digest
from gemmsmith.fusing.backend.joint_pass import JointPass
from gemmsmith.fusing.backend.service import Service, Settings, forget_folders, service_for
from gemmsmith.ops.attention.serving.math_path import MathPath
from gemmsmith.ops.attention.serving.tracing import fused_when_compiled

REWRITES = {patches.embed_patches: patches.rewrite, experts.multiply_groups: experts.rewrite}  # by what each puts in


def settings_in(options: dict[str, Any]) -> Settings:
    """Takes ours out, which leaves Inductor's."""
    force, tuned = options.pop("force", False), options.pop("tuned", None)
    if not isinstance(force, bool):
        raise InputError(f'the option "force" must be True or False, not {force!r:.80}')
    if not isinstance(tuned, str | os.PathLike | None):
        raise InputError(f'the option "tuned" must be the path of a folder, not {tuned!r:.80}')
    return Settings(force, None if tuned is None else Path(tuned).absolute())


def rewrite(module: fx.GraphModule, service: Service) -> None:
    """Restates calls in Dynamo's graph as products, so that autograd gives those of their gradients too."""
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node, one in itertools.product(part.graph.nodes, REWRITES.values()):
            if node.op == "call_function":
                one(node, service)
        part.recompile()


def passes_for(service: Service, circumstances: str) -> dict[str, Any]:
    """As Inductor's settings. Its caches must also be told that what the rewrites put in is safe to keep."""
    kinds, known = (JointPass, InductorPass), config.unsafe_marked_cacheable_functions
    passes = {x.setting: x(service.namespace, circumstances, getattr(config, x.setting)) for x in kinds}
    functions = {f"{x.__module__}.{x.__name__}": code_digest().hex() for x in REWRITES}
    return passes | {"unsafe_marked_cacheable_functions": known | functions}


class Backend:
    __name__ = "gemmsmith"

    def __init__(self) -> None:
        self.inductors: list[Any] = []  # one for each set of its options

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] = {}
    ) -> Any:
        service = service_for(settings_in(others := dict(options)))
        inductor = torch._TorchCompileInductorWrapper(mode, others, None)
        self.inductors += [inductor] * (inductor not in self.inductors)
        devices = sorted({x.device for x in inputs if isinstance(x, torch.Tensor)}, key=str)
        service.warn_if_idle(devices)
        rewrite(module, service)
        with config.patch(inductor.config):
            ours = passes_for(service, service.circumstances(devices))
            layers = encoder.decompositions(module.graph, service)
            table = {**select_decomp_table(), **layers} if layers else None
        with fused_when_compiled(MathPath(), service.block):
            return compile_fx(module, inputs, config_patches=inductor.config | ours, decompositions=table)

    def reset(self) -> None:
        """For torch.compiler.reset."""
        while self.inductors:
            self.inductors.pop().reset()
        explanation.forget()
        forget_folders()


backend = Backend()
