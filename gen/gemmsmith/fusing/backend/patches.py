"""A convolution that cuts an image into patches, as a vision transformer's first layer does, is a product.

cuDNN's kernels are made for many channels. On an image's few they are slow.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gemmsmith.fusing.backend.mirrors import linear_taken
from gemmsmith.fusing.backend.service import Service
from gemmsmith.fusing.backend.sizes import examples_of
from gemmsmith.fusing.nodes import named_arguments

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
MOST_CHANNELS = 4


def patches_of(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """As (batch, *places, values)."""
    for axis, size in reversed(list(enumerate(sizes, 2))):
        count = x.shape[axis] // size
        x = x.narrow(axis, 0, count * size).view(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return x.permute(0, *range(2, x.ndim, 2), *range(1, x.ndim, 2)).flatten(len(sizes) + 1)


def embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
    """A convolution's result is no view. Inductor drops the copy where nobody could tell."""
    result = functional.linear(patches_of(x, weight.shape[2:]), weight.flatten(1), bias).movedim(-1, 1)
    return result.clone(memory_format=torch.preserve_format if channels_last else torch.contiguous_format)


def is_patching(x: Tensor, weight: Tensor, given: dict[str, Any]) -> bool:
    def is_all(name: str, wanted: Sequence[int]) -> bool:
        values = given[name] if isinstance(given[name], list | tuple) else [given[name]]
        return list(values) * (len(wanted) if len(values) == 1 else 1) == list(wanted)

    if not (x.ndim == weight.ndim and all(isinstance(size, int) for size in weight.shape)):
        return False
    _, channels, *sizes = weight.shape
    is_plain = given["groups"] == 1 and is_all("padding", [0] * len(sizes)) and is_all("dilation", [1] * len(sizes))
    return is_plain and is_all("stride", sizes) and math.prod(sizes) > 1 and channels <= MOST_CHANNELS


def rewrite(node: fx.Node, service: Service) -> None:
    """A node of Dynamo's graph, if we would take its product at float32's full precision."""
    if node.target not in CONVOLUTIONS:
        return
    given = named_arguments(node, DEFAULTS)
    if not (examples := examples_of(given["input"], given["weight"], node)):
        return
    x, weight, result = examples
    if result.dtype is torch.float32 and is_patching(x, weight, given):
        call = linear_taken((result.shape[0], *result.shape[2:]), weight, service)
        if call and call.precision == "full":
            node.target, node.kwargs = embed_patches, {}
            node.args = (given["input"], given["weight"], given["bias"], not result.is_contiguous())
