"""A graph's elementwise calls as a Chain. make_fx tells which of aten's operators a call runs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from gemmsmith.errors import InputError
from gemmsmith.fusing.chain import lower
from gemmsmith.fusing.nodes import META, dtype_name, evaluate, is_tensor, name_of, stand_in, tensors_read, val
from gemmsmith.ops.matmul.graph import DTYPES, Chain, EpilogueInput, Graph, Step
from gemmsmith.runtime.plan import Memo

NEVER = {"", "getitem", "get_data_attr", "product", "store", "call_layer", "call_part"}
CASTS = {"to", "_to_copy", "type_as", "convert_element_type"}
PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"}

_answers = Memo()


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


def written_step(node: fx.Node, names: dict[fx.Node, str]) -> Step:
    def spelled(value: object) -> str:
        return names[value] if isinstance(value, fx.Node) else f'"{value}"' if isinstance(value, str) else repr(value)

    target: Any = node.target
    word, result, first = target._opname, node.meta["val"], node.all_input_nodes[0].meta["val"]
    if word in CASTS and result.device == first.device:
        return Step(names[node], "to.dtype", (spelled(node.args[0]), str(result.dtype)))
    if word in CASTS or (target.is_view and word not in ("detach", "alias", "contiguous")) or target._schema.is_mutable:
        raise NotImplementedError(f"{word} is no elementwise operator")
    if word == "prelu" and (result.ndim == 2 or node.all_input_nodes[-1].meta["val"].shape in ((), (1,))):
        target = torch.ops.aten._prelu_kernel.default  # whose weight broadcasts as any operand does
    keywords = (f"{key}={spelled(value)}" for key, value in node.kwargs.items() if key not in PLACEMENT)
    return Step(names[node], str(target).removeprefix("aten."), (*map(spelled, node.args), *keywords))


@functools.cache
def can_lower(step: Step, dtypes: tuple[str, ...]) -> bool:
    try:
        lower(Graph((step,), (step.name,)), {f"p{index}": dtype for index, dtype in enumerate(dtypes)}, "float32")
    except Exception:  # whatever torch raises when it is given stand-ins for the arguments of another kind of operator
        return False
    return True


def is_step(node: fx.Node) -> bool:
    """Whether a kernel can do this aten operator, and its derivative. It may raise if not."""
    inputs = {x: f"p{index}" for index, x in enumerate(node.all_input_nodes)}
    *dtypes, own = (dtype_name(val(x)) for x in (*inputs, node))
    fits = {*dtypes, own} <= set(DTYPES) and max(val(x).ndim for x in inputs) == val(node).ndim
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return fits and is_aten and can_lower(written_step(node, inputs | {node: "y"}), tuple(dtypes))


def is_elementwise(call: fx.Node) -> bool:
    name = name_of(call)
    if name in NEVER or "dropout" in name or not is_tensor(call) or call.kwargs.get("out") is not None:
        return False
    if not all(isinstance(val(x), Tensor | torch.device) for x in call.all_input_nodes):
        return False
    if "elementwise" not in call.meta:
        call.meta["elementwise"] = remembered([call], tensors_read(call), None, lambda: has_only_steps(call))
    return bool(call.meta["elementwise"])


def has_only_steps(call: fx.Node) -> bool:
    try:
        nodes = aten_graph([call], tensors_read(call))[1]
        return all(map(is_step, nodes)) if nodes else name_of(call) in ("contiguous", "to")
    except Exception:  # an operator with no functional twin, or one that needs data or a device
        return False


def remembered(calls: Sequence[fx.Node], inputs: Sequence[fx.Node], extra: Hashable, answer: Callable[[], Any]) -> Any:
    """A model's layers ask the same again and again. Only aten's operators are sure to mean the same each time."""
    if not all(isinstance(call.target, torch._ops.OpOverload) for call in calls):
        return answer()
    places = {x: f"%{index}" for index, x in enumerate((*inputs, *calls))}
    steps = [(call.target, fx.map_arg((call.args, call.kwargs), places.get)) for call in calls]
    key = repr((steps, [(val(x).shape, val(x).stride(), val(x).dtype) for x in inputs])), extra
    return _answers[key] if key in _answers else _answers.keep(key, answer())


def chain_of(calls: Sequence[fx.Node], sums: Sequence[fx.Node], operands: dict[fx.Node, EpilogueInput]) -> Chain | None:
    """`sums` is the product, or the two of a pair. The last call gives the result. None if they run no operator."""
    trace = functools.partial(traced_chain, calls, sums, operands)
    return cast(Chain | None, remembered(calls, [*sums, *operands], (len(sums), *operands.values()), trace))


def traced_chain(
    calls: Sequence[fx.Node], sums: Sequence[fx.Node], operands: dict[fx.Node, EpilogueInput]
) -> Chain | None:
    inputs, nodes = aten_graph(calls, [*sums, *operands])
    names = dict(zip(inputs, [*"xu"[: len(sums)], *(f"p{index}" for index in range(len(operands)))], strict=True))
    dtypes = {name: dtype_name(val(node)) for node, name in names.items()}
    names |= {node: f"t{index}" for index, node in enumerate(nodes)}
    if not nodes:
        return None
    try:
        written = Graph(tuple(written_step(node, names) for node in nodes), (names[nodes[-1]],))
        return Chain(written, *lower(written, dtypes, dtypes["x"]), tuple(operands.values()), len(sums) == 2)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot fuse {', '.join(str(node.target) for node in nodes)[:200]}: {error}") from None
