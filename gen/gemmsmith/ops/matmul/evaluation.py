"""Products and epilogues as torch computes them."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.matmul.epilogue import ACTIVATIONS, Epilogue
from gemmsmith.ops.matmul.graph import Graph
from gemmsmith.ops.matmul.runtime.product import as_matrices
from gemmsmith.ops.matmul.spec import KernelSpec


def dtypes_of(spec: KernelSpec) -> list[torch.dtype]:
    """Of A, B and the result."""
    return [getattr(torch, name) for name in spec.formats]


def torch_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in `dtype`. Of all mixed products, torch itself has only that of two 16-bit operands on a GPU."""
    if a.dtype is b.dtype is dtype:
        return a @ b
    if not (a.is_cuda and a.itemsize == b.itemsize == 2):
        return (a.float() @ b.float()).to(dtype)
    if a.ndim == b.ndim == 2:
        return torch.mm(a, b, out_dtype=dtype)
    a, b, shape = as_matrices(a, b)
    return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=dtype).view(shape)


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
