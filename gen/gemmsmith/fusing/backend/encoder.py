"""nn.TransformerEncoderLayer's fast path for inference is one operator, with its products and attention inside.

These are its steps, so that the pass can see them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gemmsmith.fusing.backend.mirrors import linear_taken
from gemmsmith.fusing.backend.service import Service
from gemmsmith.fusing.backend.sizes import examples_of
from gemmsmith.ops.attention.serving.fast_path import Arguments, compact_mask, is_valid, merged

LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default


def attended(x: Arguments) -> Tensor:
    packed = functional.linear(x.query, x.in_weight, x.in_bias)
    q, k, v = packed.unflatten(2, (3, x.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    if (mask := compact_mask(x)) is None:
        return merged(x, functional.scaled_dot_product_attention(q, k, v))
    hidden = mask.bool()
    out = merged(x, functional.scaled_dot_product_attention(q, k, v, ~hidden))
    return out.masked_fill(hidden.all(3, keepdim=True).any(1), math.nan)  # as torch, where a head sees no key


def layer(source: Tensor, width: int, heads: int, *others: Any) -> Any:
    """With the operator's arguments."""
    (use_gelu, norm_first, eps), norms, (w1, b1, w2, b2) = others[4:7], others[7:11], others[11:15]
    mask, mask_type = (*others[15:], None, None)[:2]

    def arguments(x: Tensor) -> Arguments:
        return Arguments._make((x, x, x, width, heads, *others[:4], mask, False, False, mask_type))

    def feed_forward(x: Tensor) -> Tensor:
        x = functional.linear(x, w1, b1)
        x = functional.gelu(x, approximate="tanh" if x.is_cuda else "none") if use_gelu else x.relu()  # as torch's
        return functional.linear(x, w2, b2)

    if not is_valid(arguments(source)):
        return NotImplemented
    x = source
    for block, (weight, bias) in ((lambda x: attended(arguments(x)), norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


def decompositions(graph: fx.Graph, service: Service) -> dict[Any, Callable[..., Any]]:
    """For Dynamo's graph, if we would take the product that projects a layer's input."""
    layers = [x for x in graph.nodes if x.target is torch._transformer_encoder_layer_fwd]
    given = filter(None, (examples_of(node.args[0], node.args[3]) for node in layers))
    taken = (linear_taken(source.shape[:-1], weight, service) for source, weight in given)
    return {LAYER: layer} if any(taken) else {}
