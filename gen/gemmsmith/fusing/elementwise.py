"""A graph's calls as aten operators, for a Chain. make_fx tells which operators a call runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from gemmsmith.fusing import chain
from gemmsmith.fusing.nodes import META, evaluate, is_tensor, name_of, stand_in, tensors_read, val
from gemmsmith.ops.matmul.graph import Chain, EpilogueInput

NEVER = {"", "getitem", "get_data_attr", "product", "store", "call_layer", "call_part"}


def aten_graph(calls: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes of `inputs`, and those of the operators, none of them in place."""

    def run(*tensors: Tensor) -> Any:
        values = dict(zip(inputs, tensors, strict=True))
        for call in calls:
            values[call] = evaluate(call, *fx.map_arg((call.args, call.kwargs), lambda x: values.get(x, META)))
        return values[calls[-1]]

    nodes = make_fx(run, pre_dispatch=True)(*(stand_in(val(x)) for x in inputs)).graph.nodes
    operators = [node for node in nodes if node.op not in ("placeholder", "output")]
    for node in operators:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            packet = getattr(torch.ops.aten, node.target._opname.removesuffix("_"))
            node.target = functional = getattr(packet, node.target._overloadname)
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: stand_in(val(x)))
            if functional(*args, **kwargs).dtype != val(node).dtype:
                raise NotImplementedError("the operator rounds to its first argument's dtype")
    return [node for node in nodes if node.op == "placeholder"], operators


def is_elementwise(call: fx.Node) -> bool:
    name = name_of(call)
    if name in NEVER or "dropout" in name or not is_tensor(call) or call.kwargs.get("out") is not None:
        return False
    if not all(isinstance(val(x), Tensor | torch.device) for x in call.all_input_nodes):
        return False
    if "elementwise" not in call.meta:
        try:
            nodes = aten_graph([call], tensors_read(call))[1]
            call.meta["elementwise"] = all(map(chain.is_elementwise, nodes)) if nodes else name in ("contiguous", "to")
        except Exception:  # an operator with no functional twin, or one that needs data or a device
            call.meta["elementwise"] = False
    return bool(call.meta["elementwise"])


def chain_of(calls: Sequence[fx.Node], sums: Sequence[fx.Node], operands: dict[fx.Node, EpilogueInput]) -> Chain | None:
    """None if the calls run no operator."""
    inputs, nodes = aten_graph(calls, [*sums, *operands])
    kinds = list(zip(inputs[len(sums) :], operands.values(), strict=True))
    return chain.chain_of(nodes, inputs[: len(sums)], kinds) if nodes else None
