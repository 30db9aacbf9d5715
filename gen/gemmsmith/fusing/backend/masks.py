"""Drops an attention mask that says no more than `is_causal` does, or hides nothing.

While it is traced, transformers cannot look at its mask, so it always passes one. Then no kernel skips the hidden half.
A mask that the graph computes from no input is the same in every call, and can be looked at now.
"""

import functools
import operator
from typing import Any, cast

import torch
from torch import Tensor, fx

from gemmsmith.fusing.backend.explanation import remark_on
from gemmsmith.fusing.nodes import named_arguments, val, without_repeats

aten = torch.ops.aten
KERNELS = ("efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
OPERATORS = [getattr(aten, f"_scaled_dot_product_{x}{part}").default for x in KERNELS for part in ("", "_backward")]
HIDDEN, HIDDEN_FROM_CUDNN = -1e30, -65504.0  # or less. torch gives cuDNN the second for a mask's False


def is_fixed(node: fx.Node) -> bool:
    """Whether it gives the same result whenever its arguments are the same."""
    if node.op == "get_attr":  # what torch.tensor made while tracing
        return all(user.target is aten.lift_fresh_copy.default for user in node.users)
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return target is operator.getitem
    is_arbitrary = torch.Tag.nondeterministic_seeded in target.tags or "empty" in target.name()
    return target.namespace in ("aten", "prims") and not (is_arbitrary or target._schema.is_mutable)


def constant(node: fx.Node) -> Tensor | None:
    """Its value, if that depends on no input. A size that varies is one."""
    steps, waiting = {node}, [node]
    while waiting:
        if not is_fixed(step := waiting.pop()):
            return None
        waiting += (new := set(step.all_input_nodes) - steps)
        steps |= new
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for step in sorted(steps):
        copies[step] = graph.node_copy(step, copies.__getitem__)
    graph.output(copies[node])
    value: Tensor = fx.Interpreter(cast(Any, node.graph.owning_module), graph=graph).run()
    return value


def is_causal(mask: fx.Node, hidden: float) -> bool | None:
    """False for one that hides nothing, and None for any other."""
    if val(mask).ndim < 2 or not val(mask).is_floating_point() or (x := constant(mask)) is None:
        return None
    x = without_repeats(x)
    if not x.any():
        return False
    if x.shape[-2] != x.shape[-1]:
        return None
    later = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return bool(torch.where(later, x <= hidden, x == 0).all()) or None


def simplify(graph: fx.Graph) -> None:
    """For the graph that has both passes in it. Real tensors must be allowed."""
    judged = functools.cache(is_causal)
    for node in (x for target in OPERATORS for x in graph.find_nodes(op="call_function", target=target)):
        schema = cast(Any, node.target)._schema.arguments
        given = named_arguments(node, {x.name: x.default_value for x in schema})
        name = "attn_bias" if "attn_bias" in given else "attn_mask"
        hidden = HIDDEN_FROM_CUDNN if "cudnn" in str(node.target) else HIDDEN
        if not isinstance(mask := given[name], fx.Node) or (causal := judged(mask, hidden)) is None:
            continue
        given |= {name: None, "is_causal": causal or given["is_causal"]}
        node.args = tuple(given[x.name] for x in schema if not x.kwarg_only)
        node.kwargs = {x.name: given[x.name] for x in schema if x.kwarg_only and given[x.name] is not None}
        remark_on(node, "its mask was causal, and is dropped" if causal else "its mask hid nothing, and is dropped")
