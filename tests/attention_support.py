"""Folders of attention with the cost model's picks, and torch's answers in float64."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import gemmsmith
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.attention.families.hopper import Hopper, HopperGradients
from gemmsmith.ops.attention.spec import AttentionProblem
from gemmsmith.targets.device import NOMINAL
from gemmsmith.tuning import making
from gemmsmith.tuning.request import Request

SIZE = 24  # no multiple of 16, so the kernels pad it
PROBLEM = AttentionProblem((2, 4, 200, SIZE), (2, 4, 200, SIZE))

# Enough jobs for a second wave, whose tiles are packed meanwhile. It is ragged in every size.
EVERYTHING = AttentionProblem((12, 8, 333, 40), (12, 4, 270, 40), causal=True, mask="bias", dropout=0.1)
WAYS = {
    "beforehand": {"block_m": 192, "block_n": 32, "held": 0},
    "meanwhile": {"block_n": 48, "pack_meanwhile": 1},
    "in stages": {"block_n": 48, "held": 0, "stage_split": 1},
    "in stages, deep": {"block_m": 64, "block_n": 80, "stage_split": 1, "deep_loads": 1},
}


def splitting(way, role):
    """The spec, the config and the source of a kernel that splits its tiles in one of the WAYS."""
    spec, knobs, hopper = EVERYTHING.spec(role), WAYS[way], NOMINAL["sm_90a"]
    twice = {f"{side}_{name}": value for side in "qk" for name, value in knobs.items()}
    config = Hopper(**knobs) if role == "forward" else HopperGradients(**twice)
    assert not list(config.violations(spec, hopper))
    return spec, config, kernel_source(spec, config, hopper, "")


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
