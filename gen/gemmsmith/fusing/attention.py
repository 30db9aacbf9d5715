"""Which calls of F.scaled_dot_product_attention the kernels can take, and the problem that each poses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gemmsmith.artifact.program import Part
from gemmsmith.errors import InputError
from gemmsmith.fusing.nodes import (
    aliases,
    before,
    call_part,
    name_of,
    require,
    stand_in,
    substitute,
    tensors_read,
    val,
    written,
)
from gemmsmith.ops.attention.runtime.attention_arguments import in_fours, with_four_dimensions
from gemmsmith.ops.attention.runtime.attention_call import LARGEST_SIZE
from gemmsmith.ops.attention.runtime.attention_function import define_attention
from gemmsmith.ops.attention.runtime.attention_kernels import AttentionKernels
from gemmsmith.ops.attention.runtime.attention_plans import Options, variant_of
from gemmsmith.ops.attention.spec import AttentionProblem

ATTENTION = "scaled_dot_product_attention"
ON_TORCH = f"torch.nn.functional.{ATTENTION}"


class Arguments(NamedTuple):
    """By torch's names."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False

    @classmethod
    def of(cls, node: fx.Node, convert: Callable[[fx.Node], Any]) -> "Arguments":
        return cls(*fx.map_arg(node.args, convert), **fx.map_arg(node.kwargs, convert))


DROPOUT = Arguments._fields.index("dropout_p")


def attention_calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if name_of(node) == ATTENTION]


def drop_only_in_training(node: fx.Node, source: str) -> None:
    """`source` names a layer's mode, which the graph then reads in each call."""
    if dropout := node.args[DROPOUT]:
        with before(node) as builder:
            mode = node.graph.placeholder("training")
            mode.meta.update(val=True, source=source)
            (switched := (builder(mode) * dropout).node).meta["mode"] = True
        node.update_arg(DROPOUT, switched)


def mode_of(node: fx.Node) -> str | None:
    """The expression that switches its dropout, if one does."""
    return next((x.all_input_nodes[0].meta["text"] for x in node.all_input_nodes if "mode" in x.meta), None)


def examples_of(node: fx.Node) -> Arguments:
    return Arguments.of(node, lambda x: stand_in(val(x)) if isinstance(val(x), Tensor) else val(x))


@functools.cache
def without_kernels() -> Callable[..., Tensor]:
    """A folder's function, for meta tensors: it refuses what any folder would, and lays out the result alike."""
    return define_attention(AttentionKernels(arch="sm_90a", sizes=(0, 0), sources={}))


def attention_problems(node: fx.Node) -> list[AttentionProblem | None]:
    """One, or where a mode switches its dropout, those in training and in eval mode."""
    given = examples_of(node)
    return [problem_of(node, one) for one in (given, *[given._replace(dropout_p=0.0)] * bool(mode_of(node)))]


def problem_of(node: fx.Node, given: Arguments) -> AttentionProblem | None:
    """If the kernels cannot take the call on any device, the node's meta says why under "obstacle"."""
    try:
        without_kernels()(**given._asdict())
        *tensors, mask, _ = with_four_dimensions(*given[:4], given.enable_gqa)
        q, k, v = map(in_fours, tensors)
        kind = variant_of((q, k, v, mask), Options(0.0, False, 1.0)).mask
        problem = AttentionProblem(tuple(q.shape), tuple(k.shape), bool(given.is_causal), kind, float(given.dropout_p))
        if problem.dropout and (other := off_fused_path(given)):
            raise InputError(f"with {other}, torch's dropout draws another mask than the kernels'")
    except (InputError, TypeError, ValueError) as error:
        node.meta["obstacle"] = str(error)
        return None
    return problem


def off_fused_path(given: Arguments) -> str | None:
    """What sends a call on a GPU to torch's math path."""
    q, k, v, mask = given[:4]
    if not q.ndim == k.ndim == v.ndim == 4:
        return "tensors that are not 4-D"
    if not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return "grouped heads or a broadcast batch"
    if q.size(3) % 4 or v.size(3) % 4:
        return "a head size that is no multiple of 4"
    return "strided rows" if any(x.stride()[-1:] != (1,) for x in (q, k, v, mask) if x is not None) else None


def call_attention(node: fx.Node, parts: list[Part | None]) -> None:
    """Puts a part's function in the node's place. There is a part for each of `attention_problems`."""
    functions = [f"{part.name}.{part.problem.function}" if part else ON_TORCH for part in parts]
    function = "({} if {mode} else {})".format(*functions, mode=mode) if (mode := mode_of(node)) else functions[0]
    changed = any(node in aliases(x) for call in node.graph.nodes for x in written(call))
    with before(node) as builder:
        q, k, v, *_ = Arguments.of(node, builder)
        builder.call(require, "not torch.is_autocast_enabled({0}.type)", q.device)
        if examples_of(node).dropout_p:  # see off_fused_path
            builder.call(require, "{0}.ndim == 4 and {0}.shape[:2] == {1}.shape[:2] == {2}.shape[:2]", q, k, v)
        result = builder.call(call_part, function, *node.args, **node.kwargs)
        result.node.meta.update(node.meta, val=without_kernels()(**examples_of(node)._asdict()))
        if changed:  # backward needs the result as it was, and a change through a view needs torch's layout
            layout = torch.contiguous_format if val(node).is_contiguous() else torch.preserve_format
            result = result.clone(memory_format=layout)
            result.node.meta["is_plumbing"] = True
        substitute(node, result)


def restate_wide_heads(graph: fx.Graph) -> None:
    """As two products around a softmax, if heads are too wide for the kernels and the scores no larger than Q."""
    for node in attention_calls(graph):
        given = examples_of(node)
        plain = given.attn_mask is None and not (given.dropout_p or given.is_causal or given.enable_gqa)
        wide = given.query.size(-1) >= max(LARGEST_SIZE + 1, given.key.size(-2))
        if plain and wide and all(val(x).dtype == torch.float32 for x in tensors_read(node)):
            with before(node) as builder:
                q, k, v, *_, scale, _ = Arguments.of(node, builder)
                if scale is None:
                    builder.call(require, f"{{0}} == {given.query.size(-1)}", q.size(-1))
                    scale = given.query.size(-1) ** -0.5
                substitute(node, (q @ k.mT * scale).softmax(-1) @ v)
