"""The float32 experts of transformers, as grouped products.

torch cannot trace its own grouped product in float32. So while it is traced, transformers calls an operator of its own,
which loops over the groups on the host.
"""

from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith.fusing.backend.mirrors import is_taken
from gemmsmith.fusing.backend.service import Service, services
from gemmsmith.fusing.backend.sizes import examples_of
from gemmsmith.fusing.nodes import named_arguments

LOOP = "transformers.grouped_mm_fallback"


def multiply_groups(namespace: str, x: Tensor, weights: Tensor, offsets: Tensor) -> Any:
    return services[namespace].grouped.aten(x.contiguous(), weights, offsets.int())


def rewrite(node: fx.Node, service: Service) -> None:
    """A node of Dynamo's graph, if we would take the call."""
    if str(node.target).removesuffix(".default") != LOOP:
        return
    operands = named_arguments(node, dict.fromkeys(("input", "weight", "offs"))).values()
    if not (examples := examples_of(*operands)):
        return
    x, weights, offsets = examples
    if all(isinstance(size, int) and size % 4 == 0 for size in weights.shape[1:]):  # as the gradients need
        with x.fake_mode:
            examples = [x.contiguous(), weights, offsets.to(torch.int32)]
        if is_taken(service.grouped, examples, service):
            node.target, node.args, node.kwargs = multiply_groups, (service.namespace, *operands), {}
