"""A kernel finds out by itself that an operand which stays packed has changed."""

import ctypes
import math

import pytest
import torch

from cases import Case, build_cases, described
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.convention import Call
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.plan import Layout

of, ANY_SHAPE = KernelSpec.of, KernelSpec.for_any_shape("float32", "full", Epilogue(bias=True))
# By name: the product, its family and knobs, and the operand that is kept. A GPU's are too large to be read whole.
KERNELS = {
    "cpu": (of(130, 301, 403), "cpu", {}, "b"),
    "cpu_complex_stack": (of(130, 170, 191, batch=3, transpose_b=True, dtype="complex64"), "cpu", {}, "b"),
    "strips": (of(130, 1101, 1203), "wgmma", {}, "b"),
    "rows_beside_registers": (of(130, 1101, 1204, transpose_b=True), "wgmma", {"register_split": 1}, "b"),
    "surveyed": (of(130, 200, 40_000, transpose_b=True), "wgmma", {}, "b"),
    "meanwhile": (of(9000, 700, 130), "wgmma", {"promote_every": 1, "pack_meanwhile": 1, "raster": 1}, "a"),
    "beside_meanwhile": (of(9000, 1100, 1030), "wgmma", {"pack_meanwhile": 1, "raster": 1}, "b"),
    "complex_stack": (
        of(500, 70, 501, batch=3, transpose_a=True, dtype="complex64"),
        "wgmma",
        {"promote_every": 1},
        "a",
    ),
    "bfloat16": (of(136, 1501, 1504, dtype="bfloat16"), "mma", {}, "b"),
    "padded": (ANY_SHAPE.at(Shape(1, 130, 1101, 1203)), "wgmma", {"split_k": 0}, "b"),
}


def at(weight, place):
    """The entry that lies that far through the weight."""
    return tuple(int(size * place) for size in weight.shape)


def mostly_zero(weight):
    weight.zero_()[at(weight, 0.37)] = 1


def planting(value):
    def plant(weight):
        weight[at(weight, 0.61)] = value

    return plant


def nudge(weight):
    values = torch.view_as_real(weight) if weight.is_complex() else weight
    values.view(torch.int32 if values.itemsize == 4 else torch.int16).add_(1)


# By name: what is done to a normal weight before it is packed, and what afterwards.
WRITES = {
    "negated": (None, torch.Tensor.neg_),
    "last_bit": (None, nudge),
    "rows_reversed": (None, lambda weight: weight.copy_(weight.flip(-2))),
    "zeroed": (None, torch.Tensor.zero_),
    "sparse_doubled": (mostly_zero, lambda weight: weight.mul_(2)),
    "zeros_to_sparse": (torch.Tensor.zero_, mostly_zero),
    "masked_but_one": (lambda weight: weight.mul_(0), planting(0.5)),  # its zeros have both signs
    "constant_but_one": (lambda weight: weight.fill_(1), planting(0.5)),
    "outlier_clamped": (planting(100), lambda weight: weight.masked_fill_(weight.abs() > 10, 10)),
    "nan_replaced": (planting(math.nan), torch.Tensor.nan_to_num_),
}


class Kept:
    """A kernel and its operands, of which `weight` stays packed."""

    def __init__(self, spec, library, side, where):
        self.launcher, self.side, self.filled = Launcher(spec.kernel(""), library), side, False
        shape, generator = spec.shape, torch.Generator(where).manual_seed(0)

        def operand(rows, columns, transposed):
            rows, columns = (columns, rows) if transposed else (rows, columns)
            sizes = (shape.batch, rows, columns + 5 * spec.any_shape)
            x = torch.randn(sizes, generator=generator, device=where, dtype=getattr(torch, spec.dtype))[..., :columns]
            return x.mT if transposed else x

        self.a, self.b = operand(shape.m, shape.k, shape.transpose_a), operand(shape.k, shape.n, shape.transpose_b)
        result = Layout((shape.batch, shape.m, shape.n), self.a.dtype)
        self.plan, self.weight = self.launcher.plan((self.a, self.b, None), [result]), getattr(self, side)
        call, layout = self.plan.parameters, ctypes.byref(ctypes.c_int64())
        size_bytes = self.launcher.packed_bytes(call, ctypes.c_int64(side == "b"), layout)
        self.memory = torch.randint(256, (size_bytes,), dtype=torch.uint8, device=where)

    def lend(self, address):
        call = Call.from_address(address)
        setattr(call, f"packed_{self.side}", self.memory.data_ptr())
        setattr(call, f"reuse_{self.side}", self.filled)
        self.filled = True
        return self.launcher.launch(address)

    def result(self, lend):
        (c,) = self.plan._replace(entry=lend or self.plan.entry).run((self.a, self.b, None))
        return c.view(torch.uint8)

    def is_current(self):
        return torch.equal(self.result(self.lend), self.result(None))


@pytest.fixture(scope="module", params=[("cpu" if "cpu" in name else "cuda", name) for name in KERNELS], ids="-".join)
def built(request, tmp_path_factory):
    target, name = request.param
    spec, family, knobs, side = KERNELS[name]
    where, device = described(target, family)
    config = FAMILIES[family](**knobs)
    assert list(config.violations(spec.real, device)) == []
    return spec, build_cases([Case(spec, config, device)], tmp_path_factory.mktemp("kept"))[0], side, where


@pytest.mark.parametrize(("before", "write"), WRITES.values(), ids=WRITES)
def test_the_next_call_sees_a_write_to_the_whole_weight(built, before, write):
    kept = Kept(*built)
    if before:
        before(kept.weight)
    assert kept.is_current() and kept.is_current()
    write(kept.weight)
    assert kept.is_current() and kept.is_current()


def test_a_write_to_one_entry_is_seen_within_32_calls(built):
    kept = Kept(*built)
    for place in (0.0, 0.3, 0.9999):
        kept.result(kept.lend)
        kept.weight[at(kept.weight, place)] = 0
        for _ in range(31 * kept.weight.is_cuda):  # a CPU reads it all in each call
            kept.result(kept.lend)
        assert kept.is_current()


@pytest.mark.parametrize("before", [None, mostly_zero, planting(math.nan)], ids=["normal", "sparse", "nan"])
def test_a_weight_that_has_not_changed_is_not_packed_again(built, before):
    kept = Kept(*built)
    if before:
        before(kept.weight)
    kept.result(kept.lend)
    kept.memory[:64] = 60
    for _ in range(40 if kept.weight.is_cuda else 2):
        kept.result(kept.lend)
    assert (kept.memory[:64] == 60).all()
