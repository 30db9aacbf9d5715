"""Recorded calls as aten operators, for a Chain. torch's own tracer tells which operators a call runs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from gemmsmith.ops.matmul.graph import Chain, Input
from gemmsmith.tracing import chain
from gemmsmith.tracing.calls import DEVICE, LAYER, PRODUCT, Call, Formula, Value, leaves, mapped
from gemmsmith.tracing.meta import META, stand_in


def aten_graph(calls: Sequence[Call], inputs: Sequence[Value]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes of `inputs`, and those of the operators, none of them in place."""

    def run(*tensors: Tensor) -> Tensor:
        values: dict[Any, Any] = {DEVICE: META, **dict(zip(inputs, tensors, strict=True))}
        for call in calls:
            args, kwargs = mapped(
                lambda x: values[x] if isinstance(x, Value | Formula) else x, (call.args, call.kwargs)
            )
            values[call.result] = call.function(*args, **kwargs)
        result: Tensor = values[calls[-1].result]
        return result

    nodes = make_fx(run, pre_dispatch=True)(*(stand_in("", value.example) for value in inputs)).graph.nodes
    operators = [node for node in nodes if node.op not in ("placeholder", "output")]
    for node in operators:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            packet = getattr(torch.ops.aten, node.target._opname.removesuffix("_"))
            node.target = functional = getattr(packet, node.target._overloadname)
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: stand_in("", x.meta["val"]))
            if functional(*args, **kwargs).dtype != node.meta["val"].dtype:
                raise NotImplementedError("the operator rounds to its first argument's dtype")
    return [node for node in nodes if node.op == "placeholder"], operators


@functools.lru_cache(maxsize=1024)
def is_elementwise(call: Call) -> bool:
    if call.function is None or call.name in (LAYER, PRODUCT) or not isinstance(call.result, Value):
        return False
    if any(isinstance(leaf, Formula) and leaf is not DEVICE for leaf in leaves((call.args, call.kwargs))):
        return False
    if call.operator in ("getitem", "data") or "dropout" in call.operator or call.kwargs.get("out") is not None:
        return False
    try:
        nodes = aten_graph([call], call.reads)[1]
    except (AttributeError, RuntimeError, TypeError):  # an operator with no functional twin, or one that needs data
        return False
    return all(map(chain.is_elementwise, nodes)) and bool(nodes or call.operator in ("contiguous", "to"))


def chain_of(calls: Sequence[Call], sums: Sequence[Value], operands: dict[Value, Input]) -> Chain | None:
    """None if the calls run no operator."""
    inputs, nodes = aten_graph(calls, [*sums, *operands])
    kinds: Any = list(zip(inputs[len(sums) :], operands.values(), strict=True))
    return chain.chain_of(nodes, inputs[: len(sums)], kinds) if nodes else None
