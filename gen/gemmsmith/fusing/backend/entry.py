"""The backend that pyproject.toml registers with torch."""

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
from gemmsmith.fusing.backend import encoder, explanation
from gemmsmith.fusing.backend.inductor_pass import InductorPass
from gemmsmith.fusing.backend.service import Settings, forget_folders, service_for
from gemmsmith.ops.attention.serving.math_path import MathPath
from gemmsmith.ops.attention.serving.tracing import fused_when_compiled

BEFORE_LOWERING = "post_grad_custom_pre_pass"


def settings_in(options: dict[str, Any]) -> Settings:
    """Takes ours out, which leaves Inductor's."""
    force, tuned = options.pop("force", False), options.pop("tuned", None)
    if not isinstance(force, bool):
        raise InputError(f'the option "force" must be True or False, not {force!r:.80}')
    if not isinstance(tuned, str | os.PathLike | None):
        raise InputError(f'the option "tuned" must be the path of a folder, not {tuned!r:.80}')
    return Settings(force, None if tuned is None else Path(tuned).absolute())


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
        with config.patch(inductor.config):
            ours = InductorPass(service.namespace, service.circumstances(devices), getattr(config, BEFORE_LOWERING))
            layers = encoder.decompositions(module.graph, service)
            table = {**select_decomp_table(), **layers} if layers else None
        with fused_when_compiled(MathPath(), service.block):
            patches = inductor.config | {BEFORE_LOWERING: ours}
            return compile_fx(module, inputs, config_patches=patches, decompositions=table)

    def reset(self) -> None:
        """For torch.compiler.reset."""
        while self.inductors:
            self.inductors.pop().reset()
        explanation.forget()
        forget_folders()


backend = Backend()
