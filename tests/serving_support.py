"""Real kernels with planted timings, so that who wins does not depend on this machine."""

import copy
from dataclasses import replace

import pytest
import torch

from gemmsmith.artifact.library import Area, Library, Member
from gemmsmith.artifact.manifest import Environment, read_manifest, source_hash
from gemmsmith.artifact.measurement import Accuracy, Errors, Speed, Verdict
from gemmsmith.codegen.render import kernel_source
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.serving import using
from gemmsmith.targets import probe

EXACT = Errors(0.0, 0.0, True)
LEAST_K = 4  # below which a planted library leaves a product to torch


def plant(folder, device, own_us=10.0, sustained_us=10.0, faster_sizes=(20, 40, 80), **changes):
    """`changes` are to the device that it says it was measured on."""
    manifest, real = read_manifest(folder), probe.describe(probe.resolve(device))
    speed = Speed([[own_us]] * 6, [[20.0]] * 6, sustained_us, 20.0)
    measured = {
        "speed": speed,
        "accuracy": Accuracy([Verdict("normal", True, EXACT, EXACT)], "0"),
        "faster_sizes": faster_sizes,
    }
    kernels = {role: replace(winner, **measured) for role, winner in manifest.kernels.items()}
    replace(manifest, measured=True, kernels=kernels, device=replace(real, **changes)).write(folder)
    return folder


def plant_library(folder, device, edit=str):
    """`edit` changes the kernel's source."""
    real, spec = probe.describe(probe.resolve(device)), KernelSpec.for_any_shape("float32", "full", Epilogue(bias=True))
    config = next(iter(ranked_configs(spec, real)))
    name, code = f"only{real.suffix}", edit(kernel_source(spec, config, real, "planted"))
    folder.mkdir(parents=True)
    (folder / name).write_text(code, encoding="utf-8")
    regions = [Area({"k": (0, LEAST_K - 1)}), Area({"k": (LEAST_K, 1 << 62)}, speedup=4.0)]
    member, made_by = Member(name, spec, config.family, {}, regions), Environment("0", "3")
    Library(folder.name, "gemmsmith tune --any-shape", real, made_by, 0, [member], {name: source_hash(code)}).write(
        folder
    )
    return folder


@pytest.fixture(params=["native", "python"])
def either_hook(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(using, "native_hook", lambda: "planted")
        monkeypatch.setattr(using, "_said", {using.SLOWER + "planted"})
    else:
        assert not isinstance(using.native_hook(), str), using.native_hook()


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    return torch.nn.Linear(48, 56, device=device)


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def assert_close(results, layer, x):
    for result, exact in zip(results, step(copy.deepcopy(layer).double(), x.double()), strict=True):
        assert (result - exact).norm() < 1e-6 * exact.norm()
