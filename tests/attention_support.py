"""Folders of attention with the cost model's picks, and torch's answers in float64."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import gemmsmith
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request

SIZE = 24  # no multiple of 16, so the kernels pad it
PROBLEM = AttentionProblem((2, 4, 200, SIZE), (2, 4, 200, SIZE))


def emit_attention(out, arch, problem=PROBLEM, **options):
    return gemmsmith.load(making.emit(Request(problem, out=out, **options), arch, lambda _: None))


def in_float64(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        wide = (x if x is None or x.dtype is torch.bool else x.double() for x in tensors)
        return scaled_dot_product_attention(*wide, **options).float()


def step(attend, *tensors, **options):
    """The output, and the gradient of each tensor that wants one."""
    out = attend(*tensors, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
    leaves = [x for x in tensors if x is not None and x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, grad, allow_unused=True, materialize_grads=True)]


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
