"""What a manifest records of a device, and of a folder's speed on it."""

import itertools
import platform
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from gemmsmith.artifact.loading import import_folder
from gemmsmith.artifact.manifest import Environment
from gemmsmith.artifact.measurement import Ceilings, Speed, verdict_of
from gemmsmith.ops.matmul.checks.coverage import resized, timed_sizes
from gemmsmith.ops.matmul.checks.elementwise import draw_operands, result_shape
from gemmsmith.ops.matmul.checks.harness import stored_operands
from gemmsmith.ops.matmul.evaluation import activated, dtypes_of, torch_product
from gemmsmith.ops.matmul.problem import Problem
from gemmsmith.ops.matmul.runtime.product import as_matrices
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.toolchain import compiler_flags, find_compiler
from gemmsmith.targets import probe, timing
from gemmsmith.targets.device import Device
from gemmsmith.tuning.speed import speed_of
from gemmsmith.version import VERSION


def describe(where: torch.device) -> tuple[Device, Environment]:
    device = probe.describe(where)
    compiler = find_compiler(device.arch)
    return device, Environment(
        gemmsmith=VERSION,
        python=platform.python_version(),
        torch=str(torch.__version__),
        driver=probe.ask_driver(where, "driver_version"),
        compiler=compiler.version if compiler else "",
        flags=shlex.join(compiler_flags(device.arch)),
    )


def torch_layer(a: Tensor, b: Tensor, bias: Tensor | None, spec: KernelSpec, operands: list[Tensor]) -> Tensor:
    if spec.mixed:
        c = torch_product(a, b, getattr(torch, spec.result.format))
        return c if bias is None else c.add_(bias)
    if b.ndim == 2:
        return activated(spec.epilogue, torch.nn.functional.linear(a, b.mT, bias), operands)
    return activated(spec.epilogue, a @ b if bias is None else a @ b + bias, operands)


def torch_triangle(a: Tensor, b: Tensor, structure: str) -> Tensor:
    return (a @ b).triu() if structure == "upper" else (a @ b).tril()


def import_for_timing(folder: Path) -> ModuleType:
    module = import_folder(folder)
    if hasattr(module, "go_native"):  # older folders have no native path
        module.go_native()
    return module


def measure(where: torch.device, folder: Path, problem: Problem, role: str, seed: int) -> Speed:
    """Whole calls through the folder's module, beside torch's."""
    module, spec = import_for_timing(folder), problem.spec(role)
    dtypes = dtypes_of(spec)
    torch.manual_seed(seed)
    ours: Callable[[], object]
    if role == "forward":
        shapes = zip((problem.a, problem.b, (spec.shape.n,)), dtypes, strict=True)
        a, b, bias = (torch.randn(shape, dtype=dtype, device=where) for shape, dtype in shapes)
        a, b = a.mT if problem.transpose_a else a, b.mT if problem.transpose_b else b
    else:
        stacks = (x.normal_().expand(spec.shape.batch, -1, -1).squeeze(0) for x in stored_operands(spec, where))
        a, b = stacks
    b = a.mT if spec.result.structure == "symmetric" else b
    if spec.result.triangular:
        ours, torchs = partial(module.layer, a, b), partial(torch_triangle, a, b, spec.result.structure)
    elif spec.epilogue:
        offsets = bias if problem.bias else None
        others = []
        if spec.epilogue.operands:
            a, b, _ = as_matrices(a, b)
            others = draw_operands(spec, result_shape(spec)[-a.ndim :], torch.Generator(where).manual_seed(seed))
        ours = partial(module._layer.apply, a, b, offsets, *others)
        torchs = partial(torch_layer, a, b, offsets, spec, others)
    else:
        operands = (b.mT, a.mT) if role in problem.swapped_roles else (a, b)
        ours = partial(module.matmul, a, b) if role == "forward" else partial(module._product.multiply, *operands, role)
        torchs = partial(torch_product, a, b, dtypes[2]) if spec.mixed else partial(torch.matmul, a, b)
    module.launches.clear()
    speed = speed_of(ours, torchs, where)
    assert set(module.launches) == {role}, f"the module ran {set(module.launches)} for {role}"
    return speed


def faster_sizes(where: torch.device, folder: Path, problem: Problem, role: str) -> tuple[int, ...]:
    """Halves and doubles a run-time size for as long as the kernel, host time included, still beats torch."""
    tuned = problem.spec(role)
    module = import_for_timing(folder)

    def is_faster(size: int) -> bool:
        spec = resized(tuned, size)
        a, b = (x.normal_()[0] for x in stored_operands(spec, where))
        b = a.mT if spec.result.structure == "symmetric" else b
        bias = a.new_ones(spec.shape.n, dtype=dtypes_of(spec)[2]) if spec.epilogue.bias else None
        operands = (b.mT, a.mT) if role in problem.swapped_roles else (a, b)
        others = draw_operands(spec, result_shape(spec)[1:], torch.Generator(where))
        rivals = (
            partial(module._layer.apply, a, b, bias, *others)
            if spec.epilogue or spec.result.triangular
            else partial(module._product.multiply, *operands, role),
            partial(torch_triangle, a, b, spec.result.structure)
            if spec.result.triangular
            else partial(torch_layer, a, b, bias, spec, others),
        )
        own_us, torch_us = (min(timing.back_to_back_us(rival, where, 0.005) for _ in range(2)) for rival in rivals)
        return verdict_of(torch_us / own_us) == "faster"

    smaller, larger = (itertools.takewhile(is_faster, sizes) for sizes in timed_sizes(tuned, where))
    return tuple(sorted([*smaller, getattr(tuned.shape, tuned.ranges[0]), *larger]))


def ceilings(where: torch.device) -> Ceilings:
    on_gpu = where.type == "cuda"

    def best_us(rival: timing.Rival) -> float:
        return min(min(burst) for burst in timing.race([rival], where, 1)[0])

    def tflops(size: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, dtype=dtype, device=where)
        return round(2 * size**3 / best_us(partial(torch.matmul, a, b)) / 1e6, 4)

    source, copy = torch.ones(2, (1 << 27) if on_gpu else (1 << 24), device=where)
    bandwidth = round(2 * source.nbytes / best_us(partial(copy.copy_, source)) / 1e3, 1)
    if not on_gpu:
        return Ceilings(bandwidth, tflops(1024, torch.float32), None)
    return Ceilings(bandwidth, tflops(4096, torch.float32), tflops(8192, torch.float16))
