"""Epilogues as torch computes them."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.spec.epilogue import ACTIVATIONS, Epilogue
from gemmsmith.spec.graph import Graph


def evaluate(written: Graph, inputs: Mapping[str, Tensor], unrounded: torch.dtype | None = None) -> Tensor:
    """Values of the dtype `unrounded` are kept in float32, as a kernel keeps those of its own dtype."""

    def widened(x: Tensor) -> Tensor:
        return x.float() if x.dtype is unrounded else x

    def value(text: str) -> Any:
        if text.startswith("torch."):
            return getattr(torch, text.removeprefix("torch."))
        return known[text] if text in known else float(text) if text[-3:] in ("inf", "nan") else ast.literal_eval(text)

    known = {name: widened(x) for name, x in inputs.items()}
    for step in written.steps:
        (packet, overload), given = step.operator.split("."), [text.rpartition("=") for text in step.arguments]
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        keywords = {key: value(text) for key, _, text in given if key}
        known[step.name] = widened(operator(*(value(text) for key, _, text in given if not key), **keywords))
    return known[written.outputs[0]]


def activated(
    epilogue: Epilogue, sums: Tensor, operands: Sequence[Tensor] = (), unrounded: torch.dtype | None = None
) -> Tensor:
    """All of the epilogue but its bias."""
    if chain := epilogue.chain:
        columns = (sums[..., 0::2], sums[..., 1::2]) if chain.paired else (sums,)
        return evaluate(chain.written, dict(zip(chain.inputs, (*columns, *operands), strict=True)), unrounded)
    if epilogue.activation is None:
        return sums
    activation = ACTIVATIONS[epilogue.activation]
    result: Tensor = getattr(torch.nn.functional, activation.function)(sums, **activation.options)
    return result
