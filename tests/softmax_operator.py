"""A second operator, as small as one can be and still use the whole protocol: the softmax of a matrix's rows.

Its backward pass is two kernels, of which the second reads what the first writes. Rows are given at run time, and the
width is compiled in. Importing this file registers it.
"""

import inspect
import random
import struct
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from gemmsmith.artifact.measurement import Errors, Verdict
from gemmsmith.artifact.sources import BaseWriter
from gemmsmith.campaigns.sheet import Table
from gemmsmith.codegen.render import ENVIRONMENT, render
from gemmsmith.library.space import BaseSpace
from gemmsmith.protocol.config import Config, knob
from gemmsmith.protocol.operator import BaseCall, BaseProblem, BaseSpec, Operator, derived, register
from gemmsmith.runtime.entry_points import EntryPoints
from gemmsmith.runtime.plan import Input, LaunchPlan, Layout, Output
from gemmsmith.serving.shortage import MemoryNeed
from gemmsmith.serving.sites import BaseSite, Launch
from gemmsmith.tuning.harness import BaseHarness, Case

ROLES = ("forward", "delta", "grad_x")
WIDEST = 64
BY_TORCH = {
    "forward": lambda x: x.softmax(1),
    "delta": lambda grad, y: (grad * y).sum(1),
    "grad_x": lambda grad, y, delta: y * (grad - delta[:, None]),
}


class Rows(NamedTuple):
    role: int
    rows: int
    width: int

    work = elements = property(lambda self: self.rows * self.width)
    least_size = property(lambda self: self.width)
    intensity = 16


@dataclass(frozen=True)
class Spec(BaseSpec):
    role: str
    rows: int
    width: int
    any_shape: bool = False
    op: str = "softmax"

    dtype, precision, built_ahead = "float32", "full", False
    shape = derived(lambda self: Rows(ROLES.index(self.role), self.rows, self.width))
    flops = traffic_bytes = property(lambda self: 8 * self.shape.work)
    variants = derived(lambda self: (16, 48) if self.any_shape else (self.width,))

    def at(self, shape):
        return replace(self, rows=shape.rows, width=shape.width)

    def takes(self, shape):
        return shape.role == self.shape.role and (self.any_shape or shape == self.shape)

    def variant(self, shape):
        return shape.width

    def build(self, code, variant):
        return f"#define WIDTH {variant}\n{code}" if self.any_shape else code

    def __str__(self):
        return f"softmax's {self.role}"


@dataclass(frozen=True)
class Softmax(BaseProblem):
    rows: int
    width: int
    op: str = "softmax"

    dtype, precision, roles, function = "float32", "full", ROLES, "softmax"

    def spec(self, role):
        return Spec(role, self.rows, self.width)

    def arguments(self):
        return ["--softmax", f"{self.rows}x{self.width}"]

    def default_name(self, arch):
        return f"softmax_{self.rows}x{self.width}_{arch}"

    def __str__(self):
        return f"softmax of {self.rows}x{self.width}"


@dataclass(frozen=True)
class Call(BaseCall):
    device: str
    rows: int
    width: int
    backward: bool
    obstacle: str | None = None
    op: str = "softmax"

    dtype, precision = "float32", "full"
    flops = derived(lambda self: 8 * self.rows * self.width)
    shapes = derived(lambda self: tuple(Rows(x, self.rows, self.width) for x in ((1, 2) if self.backward else (0,))))

    def problem(self, dynamic=None):
        return Softmax(self.rows, self.width)


@dataclass(frozen=True)
class Loop(Config):
    family, template = "loop", "softmax/loop.cpp.j2"

    unroll: int = knob(1, 4, default=1, coarse=True)
    flaw: int = knob(0, 1, 2, default=0)  # 1 gives a wrong result, and 2 writes outside it

    @classmethod
    def suits(cls, spec, device):
        return device.kind == "cpu"

    def violations(self, spec, device):
        if self.flaw and (self.unroll > 1 or spec.any_shape or spec.role != "forward"):
            yield "flaws are only for the search of one forward kernel to find"

    def estimate_us(self, spec, device):
        return 1 + spec.shape.work / 100 + self.unroll + self.flaw

    def workspace_bytes(self, spec, device):
        return 0


def plan_of(kernel, role, inputs):
    rows, width = inputs[0].shape
    reads = [Input.dense(slot, x) for slot, x in enumerate(inputs, 2)]
    result = Output(5, Layout((rows,) if role == "delta" else (rows, width), torch.float32))
    return LaunchPlan(kernel.launch, inputs[0].device, struct.pack("7q", *[0] * 6, rows), reads, [result], 1)


class Harness(BaseHarness):
    kinds = ("normal", "peaked")

    def case(self, kind):
        role, (_, rows, width) = self.spec.role, self.spec.shape
        x, y = torch.randn(2, rows, width, generator=torch.Generator().manual_seed(self.seed))
        inputs = (x * (20 if kind == "peaked" else 1), y.softmax(1), y[:, 0].clone())[: ROLES.index(role) + 1]
        return Case(inputs, lambda path: plan_of(EntryPoints(path), role, inputs), partial(BY_TORCH[role], *inputs))

    def verdict(self, kind, case, outputs):
        exact = BY_TORCH[self.spec.role](*(x.double() for x in case.inputs))
        misses = (float((y - exact).abs().max() / case.inputs[0].abs().max()) for y in (*outputs, case.by_torch()))
        ours, torchs = (Errors(miss, miss, True) for miss in misses)
        return Verdict(kind, ours.norm < 1e-6, ours, torchs)

    @staticmethod
    def module_rivals(module, problem, role, where):
        case = Harness(problem.spec(role), 0, where).typical
        return partial(module._run, role, *case.inputs), case.by_torch


class Writer(BaseWriter):
    def files(self, problem, device, roles, command, model):
        parts = {"cache": "cached_library", "code": "read_code", "entry_points": "EntryPoints"}
        parts |= {"plan": "Input, LaunchPlan, Layout, Output"}
        return {
            "__init__.py": render("softmax/init.py.j2", plan_of=inspect.getsource(plan_of)),
            "runtime/__init__.py": "".join(f"from .{part} import {names}\n" for part, names in parts.items()),
        }


class Space(BaseSpace):
    measures = ("work", "intensity", "elements", "width")

    @staticmethod
    def specs(dtype, device_kind):
        return [Spec(role, 64, 16, any_shape=True) for role in ROLES]

    def spread(self, seed):
        draw = random.Random(seed)
        while True:
            yield self.spec.shape._replace(rows=int(2 ** draw.uniform(0, 9)), width=draw.choice(self.spec.variants))


class Site(BaseSite):
    def __init__(self, overload, tensors, composite=False):
        self.overload, self.tensors, self.composite = overload, tensors, composite

    def describe(self, x, device, no_tf32=False):
        if x[0].ndim != 2 or x[0].dtype is not torch.float32 or x[self.tensors] not in (1, -1):
            return None
        return Call(device, *x[0].shape, self.tensors == 2, "its rows are too wide" if x[0].size(1) > WIDEST else None)

    def prepare(self, call, x, picks, loaded):
        inputs = [*x[: self.tensors], torch.empty(call.rows)]  # the last stands for delta
        roles = [pick.kernel.spec.role for pick in picks]
        plans = [plan_of(one, role, inputs[: ROLES.index(role) + 1]) for one, role in zip(loaded, roles, strict=True)]
        return Launch(picks[0].kernel.label, plans, MemoryNeed(x[0].nbytes, 4 * call.rows))

    def run(self, launch, call, x, workspace):
        if self.composite:
            return WithTorchsGradient.apply(x[0], launch.plans[0])
        tensors = list(x[: self.tensors])
        for plan in launch.plans:
            tensors += plan.run(tensors, workspace=workspace)
        return tensors[-1]


class WithTorchsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, plan):
        ctx.save_for_backward(*(results := plan.run([x])))
        return results[0]

    @staticmethod
    def backward(ctx, grad):
        return torch._softmax_backward_data(grad, *ctx.saved_tensors, 1, grad.dtype), None


class Decomposed(Site):
    """It leaves the calls that it cannot take to the site below, which counts them."""

    def describe(self, x, device, no_tf32=False):
        return call if (call := super().describe(x, device)) and not call.obstacle else None


def read_rows(text, dtype, precision):
    header, *rows = text.split()
    if header != "softmax_rows,width":
        return "no row names the columns softmax_rows and width"
    table = Table()
    for number, row in enumerate(rows, 2):
        table.add(number, Softmax(*map(int, row.split(","))))
    return table


SITES = (Site("_softmax", 1), Site("_softmax_backward_data", 2), Decomposed("special_softmax", 1, composite=True))
PARTS = [f"{__name__}:{name}" for name in ("Harness", "Writer", "SITES", "Space", "read_rows")]
OPERATOR = Operator("softmax", Softmax, Spec, {"loop": Loop}, *PARTS[:2], Call, *PARTS[2:])

ENVIRONMENT.loader.searchpath.append(str(Path(__file__).with_name("data")))
register(OPERATOR)
