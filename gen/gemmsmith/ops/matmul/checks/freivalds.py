"""Freivalds' test. It sees outputs that were skipped or are plainly wrong, in the contract's sample or not."""

import math

import torch
from torch import Tensor

from gemmsmith.ops.matmul.checks import contract, inputs
from gemmsmith.ops.matmul.checks.contract import widened
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.tuning.rejection import Rejection


class RowSums:
    """A @ (B @ signs) in float64, for the operands as they are now. `b` is a stack of one if it is shared."""

    def __init__(self, spec: KernelSpec, a: Tensor, b: Tensor, signs: Tensor) -> None:
        shape, dtype = spec.shape, torch.promote_types(a.dtype, torch.float64)
        self.spec, self.signs = spec, signs
        folded = a.new_zeros(shape.b_count, shape.k, 1, dtype=dtype)
        for index in inputs.pieces(b):
            folded[index[:2]] += widened(b[index]) @ signs[index[2], None].to(dtype)
        folded = folded.expand(shape.batch, -1, -1)
        self.sums, squares = (a.new_zeros(shape.batch, shape.m, dtype=one) for one in (dtype, torch.float64))
        for index in inputs.pieces(a):
            piece = widened(a[index])
            self.sums[index[:2]] += (piece @ folded[index[0], index[2]])[..., 0]
            squares[index[:2]] += (piece.abs() if piece.is_complex() else piece).square_().sum(2)
        self.norms = squares.sqrt_()  # of A's rows

    def check(self, result: Tensor, bias: Tensor | None, what: str) -> None:
        spec, miss, norms = self.spec, self.sums.clone(), self.norms
        if bias is not None:
            miss, norms = miss + widened(bias) @ self.signs.to(miss.dtype), norms + bias.abs().max()
        for index in inputs.pieces(result):
            miss[index[:2]] -= widened(result[index]) @ self.signs[index[2]].to(miss.dtype)
        if not bool(miss.isfinite().all()):
            raise Rejection("wrong", f"some {what} were not written, or are not finite")
        rounding = 2.0**-10 * (spec.precision == "tf32") + contract.result_rounding(spec)
        if contract.keeps_sums(spec):  # with every truncation of a chain
            rounding = contract.UNIT * spec.shape.k / contract.CHAIN_STEP
        allowed = 16 * (rounding + contract.rounding_floor(spec)) * math.sqrt(spec.shape.n)
        underflow = torch.finfo(result.dtype).tiny
        if wrong := int((miss.abs() > allowed * (norms + underflow)).sum()):
            raise Rejection("wrong", f"{wrong} of {miss.numel()} rows of {what} disagree with float64")
