"""Works out the example of each call that Dynamo traces: on plain sizes, and with every tensor on one device."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gemmsmith.fusing.nodes import META, call_layer, evaluate, name_of, stand_in
from gemmsmith.fusing.skeleton import rebuilt
from gemmsmith.runtime.guards import Guards

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(x: Any) -> Any:
    """A symbol's value, or a meta tensor that shares the memory of a fake one."""
    if not isinstance(x, Tensor):
        return x.node.hint if isinstance(x, SYMBOLIC) else x
    with unset_fake_temporarily():
        return torch.empty(0, dtype=x.dtype, device=META).set_(
            x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
        )


def opaque_twin(layer: nn.Module, need_weights: bool) -> nn.Module | None:
    """For a layer that is called as it is. Those that a kernel may do, or that have hooks, are traced through."""
    fusible = type(layer).__module__.endswith((".activation", ".flatten")) or type(layer) in (nn.Linear, nn.Identity)
    fusible = not need_weights if type(layer) is nn.MultiheadAttention else fusible
    if fusible or Guards.layer(layer) is not type(layer):
        return None
    return found[1].eval() if (found := rebuilt(layer)) else None


def layer_result(twin: nn.Module, args: Any, kwargs: Any, device: torch.device) -> Any:
    """A recurrent layer runs a single step, since torch would go through them all."""
    with unset_fake_temporarily(), torch.no_grad():
        given = {id(x): stand_in(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        (x, *others), named = tree_map_only(Tensor, lambda x: given[id(x)], (args, kwargs))
        if isinstance(twin, nn.RNNBase):
            time = int(twin.batch_first and x.ndim == 3)
            steps, state = twin(x.narrow(time, 0, 1), *others, **named)
            result = steps.new_empty(*x.shape[:-1], steps.shape[-1]), state
        else:
            result = twin(x, *others, **named)
    if result is x:
        return args[0]
    sources = [*tree_leaves((args, kwargs)), *twin.parameters()]
    return tree_map_only(Tensor, lambda y: made(y.shape, y.stride(), y.dtype, device, sources), result)


def made(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, sources: list[Any]) -> Tensor:
    trained = dtype.is_floating_point and any(getattr(x, "requires_grad", False) for x in sources)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=trained).clone()


def grouped_result(a: Tensor, b: Tensor, offs: Any = None, *others: Any, out_dtype: Any = None, **named: Any) -> Tensor:
    """torch's own meta kernel takes only bfloat16."""
    stack = [len(offs)] if a.ndim == b.ndim == 2 else [len(a)] if a.ndim == b.ndim else []
    result = a.new_empty(*stack, a.shape[-2], b.shape[-1], dtype=out_dtype)
    return made(result.shape, result.stride(), result.dtype, a.device, [a, b])


def example_of(node: fx.Node, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Notes in the node what it gave, and what it changed in place. Only arithmetic on sizes sees their symbols."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    module = getattr(node.target, "__module__", None)
    if not tensors and (module in ("_operator", "math", "builtins") or name_of(node).startswith(("sym_", "Size"))):
        return evaluate(node, args, kwargs)
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: plain(x) if isinstance(x, SYMBOLIC) else x)
    kwargs = {key: device if key == "device" else x for key, x in kwargs.items() if key != "pin_memory"}
    if name_of(node) == "to" and len(args) > 1 and type(args[1]) in (str, int, torch.device):
        args = (args[0], device, *args[2:])
    for x in tensors:
        if isinstance(x, FakeTensor):
            x.fake_device = device
    versions = [x._version for x in tensors]
    if node.target is call_layer:
        result = layer_result(node.meta["twin"], args, kwargs, device)
    elif name_of(node) in ("cuda", "cpu", "pin_memory"):
        result = args[0]
    else:
        result = grouped_result(*args, **kwargs) if name_of(node) == "grouped_mm" else evaluate(node, args, kwargs)
    changed = [at for at, x in enumerate(tensors) if x._version != versions[at]]
    in_place = kwargs.get("inplace") is True or getattr(node.meta.get("twin"), "inplace", False)
    node.meta["written"] = changed or [0] * bool(in_place)
    if any(isinstance(x, SYMBOLIC) for y in tree_leaves(result) for x in (y, *getattr(y, "shape", ()))):
        raise torch._subclasses.fake_tensor.DynamicOutputShapeException(node.target)  # type: ignore[arg-type]
    node.meta["val"] = tree_map(plain, result)
    return result
