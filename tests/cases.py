"""Seeded random products, each with a legal config."""

import random
from dataclasses import dataclass, replace

import pytest

from gemmsmith.codegen.build import build_all
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS, Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.selector import Kernel
from gemmsmith.ops.matmul.spec import STRUCTURES, Fixed, KernelSpec, Operand, Range, Result
from gemmsmith.protocol.config import Config
from gemmsmith.runtime.compiling import usable_cores
from gemmsmith.targets import probe
from gemmsmith.targets.device import Device
from support import ROOT

AS_H800 = f"-include {ROOT / 'tests/data/as_h800.h'}"  # for nvcc
KINDS = [("float32", "full"), ("bfloat16", "full"), ("float32", "full"), ("float16", "full"), ("float32", "tf32")]


@dataclass(frozen=True)
class Case:
    spec: KernelSpec
    config: Config
    device: Device


def described(device, family):
    where = probe.resolve(device)
    target = probe.describe(where)
    if not FAMILIES[family].suits(KernelSpec.of(1, 1, 1), target):
        pytest.skip(f"{family} does not run on {target.arch}")
    return where, target


def structured(spec, seed):
    """The spec with a symmetric or a triangular result, in turn."""
    result = replace(spec.result, structure=STRUCTURES[1 + seed % 3])
    spec = replace(spec, result=result, epilogue=Epilogue())
    if result.triangular:
        return spec
    side, a = Fixed(min(spec.shape.m, spec.shape.n)), replace(spec.a, shared=False)
    return replace(spec, m=side, n=side, a=a, b=replace(a, transposed=not a.transposed))


MIXED = [
    ("float32", "bfloat16", "float32"),
    ("float16", "float32", "float32"),
    ("complex64",) * 3,
    ("bfloat16", "bfloat16", "float32"),
    ("bfloat16", "float32", "bfloat16"),
    ("float32", "float32", "float16"),
    ("complex64",) * 3,
]


def in_other_formats(spec, seed):
    """The spec with mixed or complex formats, in turn."""
    a, b, result = MIXED[seed % len(MIXED)]
    formats = {"a": replace(spec.a, format=a), "b": replace(spec.b, format=b), "result": Result(result)}
    return replace(spec, **formats, precision="full", epilogue=Epilogue(spec.epilogue.bias))


def random_case(family, seed, device, largest=700, longest=(100, 600, 3000, 12000, 40000), varied=None):
    draw = random.Random(f"{family} {seed}")
    dtype, precision = KINDS[0 if family in ("cpu", "direct") else seed % len(KINDS)]
    while True:
        step = draw.choice([1, 8])
        m, n, k = (draw.randint(1, top // step) * step for top in (largest, largest, draw.choice(longest)))
        if family == "gemv":
            m, n = draw.choice([(draw.randint(1, 20), n), (m, draw.randint(1, 20))])
        batch, shared = draw.choice([(1, ""), (1, ""), (1, ""), (3, ""), (3, "a"), (2, "b")])
        layouts = (draw.random() < 0.5, draw.random() < 0.5, shared == "a", shared == "b")
        spec = KernelSpec.of(m, n, k, batch, *layouts, dtype, precision)
        if draw.random() < 0.3:
            spec = replace(spec, epilogue=Epilogue(draw.random() < 0.8, draw.choice([None, *ACTIVATIONS])))
        if batch == 1 and draw.random() < 0.4:
            spec = draw.choice([replace(spec, k=Range(typical=k)), replace(spec, m=Range(typical=m), a=Operand(dtype))])
        spec = varied(spec, seed) if varied else spec
        cramped = replace(device, memory_bytes=16 * 4 * 600 * (k + 500))  # so little room that it takes slabs
        target = cramped if draw.random() < 0.3 else device
        whole = draw.random() < 0.6
        if legal := [
            one for one in FAMILIES[family].legal(spec.real, target) if not whole or getattr(one, "split_k", 1) == 1
        ]:
            return Case(spec, draw.choice(legal), target)


def wgmma_case(spec, device, **knobs):
    config = FAMILIES["wgmma"](**{"promote_every": int(spec.scaled)} | knobs)
    assert list(config.violations(spec.real, device)) == []
    return Case(spec, config, device)


def direct_case(spec, device, **knobs):
    at_launch = {"split_k": 0, "cluster": 0} if spec.any_shape else {"promote_every": 1}
    config = FAMILIES["direct"](**at_launch | knobs)
    assert list(config.violations(spec, device)) == []
    return Case(spec, config, device)


def call_for(spec):
    """The fields of a Call that describe the typical shape, on dense operands."""
    shape = spec.shape
    return shape._asdict() | {
        "lda": shape.m if shape.transpose_a else shape.k,
        "ldb": shape.k if shape.transpose_b else shape.n,
        "a_step": shape.m * shape.k * (shape.a_count > 1),
        "b_step": shape.k * shape.n * (shape.b_count > 1),
    }


def code_of(case):
    source = kernel_source(case.spec, case.config, case.device, "test")
    return Kernel(source).laid_out(case.spec.shape.transpose_a, case.spec.shape.transpose_b).source


def build_cases(cases, folder):
    sources = list(map(code_of, cases))
    builds = build_all(sources, cases[0].device.arch, folder, usable_cores())
    assert [build.error for build in builds if not build.library] == []
    return [build.library for build in builds]
