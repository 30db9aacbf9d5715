"""Keeps torch.compile from writing the math path into a graph, where we would take the call.

The graph gets torch's fused operator instead, on repeated K and V. So it holds no operator of ours and runs anywhere,
and inside a block that operator's site takes the call.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import config
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.ops.attention.runtime.attention_arguments import as_asked, is_transformed, scale_for, wants_gradients
from gemmsmith.ops.attention.serving.backends import MATH, Arguments, backend_for, for_kernels, on_math_path
from gemmsmith.serving.sites import BaseSite, Block

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
TAG = " gemmsmith "


def for_fused_operator(x: Arguments, size: int) -> tuple[Arguments, tuple[int, ...]]:
    """The same call, and its result's leading sizes."""
    (q, k, v, mask), leading = for_kernels(x)
    if k.shape[1] != q.shape[1]:
        k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    in_rows = (one if one is None or one.stride(3) == 1 else one.contiguous() for one in (q, k, v, mask))
    return Arguments._make((*in_rows, 0.0, x.causal, scale_for(size, x.scale), False)), leading


def example_of(x: Any) -> Any:
    """A real value for a traced one, with the sizes that it has in this run. Reading it puts no guard on them."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        if x.node.hint is None:
            raise LookupError("a size depends on data")
        return x.node.hint
    if not isinstance(x, Tensor):
        return x
    shape, strides = [example_of(size) for size in x.shape], [min(example_of(step), 2) for step in x.stride()]
    memory = torch.empty(2 * sum(shape) + 1, dtype=x.dtype, device=x.device)
    return memory.as_strided(shape, strides).requires_grad_(x.requires_grad)


def gains_by_fusing(x: Arguments, block: Block) -> bool:
    if not TracingContext.try_get() or torch.compiler.is_exporting() or is_transformed():
        return False
    if any(type(one) not in (FakeTensor, FunctionalTensor, type(None)) for one in x[:4]):
        return False
    if x.q.dtype is not torch.float32 or x.q.device.type not in ("cpu", "cuda"):
        return False
    if wants_gradients([x.mask]) and not wants_gradients(x[:3]):  # the fused operator would keep no logsumexp
        return False
    with _disable_current_modes(), torch._C._DisablePythonDispatcher(), contextlib.suppress(LookupError):
        example = Arguments._make(map(example_of, x))
        if not (call := on_math_path(example)) or call.obstacle:
            return False
        if not block.would_take(replace(call, key_heads=call.heads, decomposed=False), x.q.device):
            return False
        return backend_for(for_fused_operator(example, call.size)[0]) not in (MATH, None)
    return False


@contextlib.contextmanager
def fused_when_compiled(site: BaseSite, block: Block) -> Iterator[None]:
    """The caches of AOTAutograd know a graph by its calls before they are decomposed, and by `cache_key_tag`.

    Dynamo meets a call before they are asked, so only a program that has such a call needs another tag.
    """
    operator = site.aten

    def decomposition(*arguments: Any, **options: Any) -> Any:
        x: Any = site.bind(arguments, options)
        if not gains_by_fusing(x, block):
            return operator._op_dk(COMPOSITE, *arguments, **options)
        config.cache_key_tag = config.cache_key_tag.partition(TAG)[0] + TAG + block.edition()
        fused, leading = for_fused_operator(x, int(x.q.shape[-1]))
        out = operator._op_dk(COMPOSITE, *fused[:6], scale=fused.scale)
        return as_asked(out, leading, x.v.shape[-1]).contiguous()

    if COMPOSITE not in operator.py_kernels:  # else another library has the say
        operator.py_impl(COMPOSITE)(decomposition)
    try:
        yield
    finally:
        if operator.py_kernels.get(COMPOSITE) is decomposition:
            del operator.py_kernels[COMPOSITE]
            operator._dispatch_cache.clear()
        if TAG in config.cache_key_tag:
            config.cache_key_tag = config.cache_key_tag.partition(TAG)[0]
