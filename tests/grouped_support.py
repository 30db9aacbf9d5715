"""Generated calls of torch._grouped_mm, and what they should give."""

import random

import torch

from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.grouped.spec import LIBRARY_SHAPES, GroupedSpec
from gemmsmith.targets.device import NOMINAL

FORMS = ("rows", "terms", "columns")
HOPPER = NOMINAL["sm_90a"]
# Each way in which a Hopper kernel takes its operands: whether its groups are of terms, and its knobs.
WAYS = {
    "packed rows": (False, {"stage_split": 0, "stages": 6}),
    "few rows": (False, {"block_m": 64, "block_n": 32, "cluster": 1}),
    "terms": (True, {}),
    "narrow terms": (True, {"block_n": 64, "cluster": 1, "stages": 8}),
}


def on_hopper(way):
    """A library's spec, a config, and its source for each layout of B."""
    along_k, knobs = WAYS[way]
    spec = GroupedSpec(LIBRARY_SHAPES[along_k], any_shape=True)
    config = spec.config("grouped_wgmma", knobs)
    assert not any(config.violations(spec, HOPPER))
    return spec, config, {one: spec.build(kernel_source(spec, config, HOPPER, ""), one) for one in spec.variants}


def laid_out(x, transposed, gap=0):
    """The same values, in stored rows that torch takes."""
    stored = x.mT if transposed else x
    columns = stored.shape[-1]
    room = torch.full((*stored.shape[:-1], (columns + 3) // 4 * 4 + gap), torch.nan, device=x.device)
    stored = room[..., :columns].copy_(stored)
    return stored.mT if transposed else stored


def generated(seed, device, form=None, largest=40):
    """A, B and offsets in order. Some groups are empty, and some calls leave rows over."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    form, groups = form or draw.choice(FORMS), draw.choice((1, 2, 5, 9, 40))
    m, n, k = (draw.choice((1, 4, draw.randint(1, largest), 4 * draw.randint(1, largest // 4))) for _ in range(3))
    rows = draw.randint(1, 4 * largest)
    shapes = {"rows": ((rows, k), (groups, k, n)), "terms": ((m, rows), (rows, n))}
    shapes |= {"columns": ((groups, m, k), (k, rows)), "stacks": ((groups, m, k), (groups, k, n))}
    a, b = (
        laid_out(torch.randn(shape, generator=generator).to(device), draw.random() < 0.5, draw.choice((0, 0, 8)))
        for shape in shapes[form]
    )
    ends = sorted(draw.choice((0, rows, *(draw.randint(0, rows) for _ in range(4)))) for _ in range(groups))
    return a, b, None if form == "stacks" else torch.tensor(ends, dtype=torch.int32, device=device)


def exactly(a, b, offsets):
    """In float64, with zeros past the last group."""
    a, b = a.double(), b.double()
    if offsets is None:
        return a @ b
    ends = offsets.tolist()
    spans = list(enumerate(map(slice, [0, *ends], ends)))
    if a.ndim == 3:
        return exactly(b.mT, a.mT, offsets).mT
    if b.ndim == 2:
        return torch.stack([a[:, own] @ b[own] for _, own in spans])
    return torch.cat([*(a[own] @ b[group] for group, own in spans), a.new_zeros(len(a[ends[-1] :]), b.shape[2])])


def with_gradients(function, a, b, offsets):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    c = function(a, b, offsets)
    grad = torch.randn(c.shape, generator=torch.Generator().manual_seed(1)).to(c.device)
    return c.detach(), *torch.autograd.grad(c, (a, b), laid_out(grad, False) if c.dtype is grad.dtype else grad)


def assert_exact(results, a, b, offsets):
    """Of the result and both gradients."""
    for result, exact in zip(results, with_gradients(exactly, a.double(), b.double(), offsets), strict=True):
        assert result.shape == exact.shape and (result - exact).norm() <= 1e-6 * exact.norm() + 1e-6 * bool(exact.any())
