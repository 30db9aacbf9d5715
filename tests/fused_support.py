"""Fused folders from the cost model's picks, and a comparison with the function that they stand for."""

import torch
from torch.nn import functional

from gemmsmith.fusing.functions import read_function
from gemmsmith.reports.page import write_report
from gemmsmith.tuning import making
from gemmsmith.tuning.program_request import ProgramRequest
from support import arch_of

SHAPES = ((24, 16), (40, 16), (40, 16), (16, 40))


def block(x, gate, up, down):
    """A gated pair, a residual, and an operator that stays on torch."""
    return torch.softmax(x + (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T, -1)


def tensors(device, shapes=SHAPES, seed=0):
    torch.manual_seed(seed)
    return [(torch.randn(shape, device=device) / 2).requires_grad_() for shape in shapes]


def request_for(out, function=block, shapes=SHAPES, dynamic_rows=False, **options):
    program = read_function(function, tensors("cpu", shapes), dynamic_rows=dynamic_rows)
    return ProgramRequest(program.parts[0].problem, out=out, program=program, **options)


def emit_fused(out, device="cpu", name="block", **options):
    return making.emit(request_for(out, name=name, **options), arch_of(device), write_report)


def step(function, inputs):
    y = function(*inputs)
    slope = torch.arange(y.numel(), device=y.device).view_as(y) % 5 - 2
    return y.detach(), *torch.autograd.grad(y, inputs, slope.to(y.dtype))


def assert_like(results, inputs, function=block):
    exact = step(function, [x.detach().double().requires_grad_() for x in inputs])
    for result, wanted in zip(results, exact, strict=True):
        assert result.shape == wanted.shape and (result - wanted).norm() < 5e-6 * wanted.norm()
