"""A program's own product, run again on both sides and judged by the contract."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.checks import contract, inputs
from gemmsmith.ops.matmul.serving.launching import Operands, activate, adds_in_place, matrices
from gemmsmith.ops.matmul.spec import KernelSpec

SAMPLED = 1 << 12  # outputs


def on_scratch(call: Signature, x: Operands) -> Operands:
    """The same call, such that it writes none of the program's tensors. A plan holds the strides of a padded out."""
    if x.out is None or call.obstacle or not (call.padded_out or adds_in_place(call, x)):
        return x._replace(out=None)
    scratch = x.out.new_empty_strided(x.out.shape, x.out.stride()).copy_(x.out)
    return x._replace(addend=scratch if adds_in_place(call, x) else x.addend, out=scratch)


def by_torch(operator: str, x: Operands) -> Callable[[], Tensor]:
    function = getattr(torch, operator.rstrip("_"))
    if x.addend is None:
        return partial(function, x.a, x.b, **({"out_dtype": x.out_dtype} if x.out_dtype else {}))
    options = {"use_gelu": x.use_gelu} if operator == "_addmm_activation" else {}
    return partial(function, x.addend, x.a, x.b, beta=x.beta, alpha=x.alpha, out=x.out, **options)


def most_different(ours: Tensor, torchs: Tensor) -> tuple[int, ...]:
    """The place in two stacks of results, measured against torch's largest value nearby in that row."""
    found = []
    for index in inputs.pieces(ours):
        x, y = (one[index].to(torch.promote_types(one.dtype, torch.float32)) for one in (ours, torchs))
        peaks = y.abs().nan_to_num_(0, 0).amax(2, keepdim=True).clamp_min_(torch.finfo(y.dtype).tiny)
        gaps = (x - y).abs().div_(peaks).nan_to_num_(math.inf)
        gap, place = gaps.masked_fill_((x == y) | (x.isnan() & y.isnan()), 0).flatten().max(0)
        matrix, row = divmod(int(place) // x.shape[2], x.shape[1])
        places = (matrix, row, int(place) % x.shape[2])
        found.append((float(gap), tuple(span.start + at for span, at in zip(index, places, strict=True))))
    return max(found)[1]


def judge(call: Signature, x: Operands, ours: Tensor, torchs: Tensor) -> Verdict:
    """On a sample of rows and columns. It includes those where the two whole results differ most."""
    sizes = (call.batch, call.m, call.n)
    formats = {"dtype": call.dtype, "precision": call.precision, "out_dtype": call.out_dtype}
    spec = KernelSpec.of(call.m, call.n, call.k, call.batch, **formats)  # type: ignore[arg-type]
    a, b = (one if one.ndim == 3 else one[None] for one in matrices(x))
    addend = None if x.addend is None else x.addend.expand(ours.shape).reshape(sizes)
    ours, torchs = ours.reshape(sizes), torchs.reshape(sizes)
    sample = contract.OutputSample(spec, 0, ours.device, SAMPLED)
    sample.include(*most_different(ours, torchs))
    bias = addend[0, 0] if addend is not None and call.bias else None
    product = contract.reference(spec, sample, a, b, bias, None, sample.of_output(torchs))
    added = x.beta * contract.widened(sample.of_output(addend)) if addend is not None and call.addend else 0

    def finished(c: Tensor) -> Tensor:
        """The passes after the kernel, each rounded to c's dtype."""
        c = (x.alpha * c + added).to(c.dtype)
        return activate(c, x.use_gelu) if call.activated else c

    def slow_baselines() -> list[Tensor]:
        return [finished(one) for one in product.slow_baselines()]

    sums, scale = x.alpha * product.sums + added, abs(x.alpha) * product.scale + abs(added)
    reference = contract.Reference(finished(product.exact), sums, scale, product.torchs, slow_baselines)
    return contract.judge_one_draw("the program's", spec, [sample.of_output(ours)], [reference])
