"""Each family's epilogue does alpha, beta, an addend, ReLU or GELU and a padded out= as torch's operators do."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cases import Case, build_cases
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.serving.launching import has_extras
from gemmsmith.ops.matmul.serving.sites import SITES
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.serving.providers import Pick
from gemmsmith.targets import probe

# One for each way of storing: the dtype, the family and its knobs.
KERNELS = {
    "cpu": ("float32", "cpu", {"block_m": 48, "block_n": 64, "block_k": 64}),
    "packed": ("float32", "wgmma", {"stream_k": 1}),
    "in_slabs": ("float32", "wgmma", {"overlap": 1, "cluster": 1}),
    "in_bulk": ("float32", "wgmma", {"register_split": 1, "stages": 5, "block_n": 96, "cluster": 1}),
    "swapped": ("float32", "wgmma", {"register_split": 1, "swap_ab": 1, "cluster": 1}),
    "direct": ("float32", "direct", {"cluster": 0}),
    "mma_bfloat16": ("bfloat16", "mma", {}),
    "simt": ("float32", "simt", {"block_m": 32, "block_n": 128, "block_k": 8, "thread_m": 8, "thread_n": 8}),
    "dots": ("float32", "dots", {}),
    "gemv": ("float32", "gemv", {"few": 4}),
}
CRAMPED_BYTES = 64 << 20  # of a device's memory, so that the large product below is done in slabs
SIZES = [(1, 1, 1, 8), (1, 37, 1, 40), (1, 1, 52, 40), (3, 70, 132, 72), (2, 133, 261, 136), (1, 40, 68, 3000)]
LARGE = [(1, 1500, 1700, 1104), (2, 141, 130, 9000)]  # stream-K, and slices of k in repair too


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    known = {}

    def build(target):
        device, cases = probe.describe(probe.resolve(target)), {}
        for name, (dtype, family, knobs) in KERNELS.items():
            spec = KernelSpec.for_any_shape(dtype, "full", Epilogue(bias=True)).at(Shape(1, 1, 1, 1, False, True))
            if FAMILIES[family].suits(spec, device):
                config = FAMILIES[family](**knobs, **({} if family == "cpu" else {"split_k": 0}))
                room = CRAMPED_BYTES if name == "in_slabs" else device.memory_bytes
                cases[name] = Case(spec, config, replace(device, memory_bytes=room))
                assert list(config.violations(spec, cases[name].device)) == []
        libraries = build_cases(list(cases.values()), tmp_path_factory.mktemp("extras"))
        return {name: (case, library) for (name, case), library in zip(cases.items(), libraries, strict=True)}

    def kernel(target, name):
        known[target] = known.get(target) or build(target)
        return known[target].get(name) or pytest.skip(f"{name} does not run here")

    return kernel


@pytest.fixture(params=[("cpu" if name == "cpu" else "cuda", name) for name in KERNELS], ids="-".join)
def kernel(request, built, monkeypatch):
    """Runs one of torch's overloads as `use` does."""
    monkeypatch.setattr("gemmsmith.ops.matmul.call.SURE", 0)
    (target, _), (case, library) = request.param, built(*request.param)
    launcher = Launcher(case.spec.kernel(""), library)
    pick = Pick(SimpleNamespace(device=case.device), SimpleNamespace(label="", spec=case.spec), case.spec.shape, 4.0)

    def run(overload, *arguments, **options):
        site = next(site for site in SITES if site.overload == overload)
        call = site.describe(x := site.bind(arguments, options), target)
        assert not call.obstacle
        launch = site.prepare(call, x, [pick], [launcher])
        assert not isinstance(launch, str), launch
        assert has_extras(launch.plans[0]) == bool(call.scaled or call.addend or call.activated or call.padded_out)
        return site.run(launch, call, x, None)

    run.device, run.dtype = target, launcher.dtype
    run.random = lambda *shape: torch.randn(shape, device=target).to(launcher.dtype)
    torch.manual_seed(0)
    return run


def operands(kernel, size, kind):
    """Beside a huge value a line's others lose their bits on tensor cores, so its outputs are repaired."""
    batch, m, n, k = size
    a, b = kernel.random(batch, m, k), kernel.random(batch, n, k).mT
    if kind == "normal" or kernel.dtype != torch.float32:
        return a, b
    a[:, :, 1], b[:, 0] = 0, 0
    a[:, :: 7 if kind == "lines" else 200, 0] = 1e15
    if kind == "lines":
        b[:, 1, 2::5] = 1e15
    if kind == "few":  # so few that they are summed from a list
        b[:, :, 3:] = 0
    return a, b


def view_in_room(kernel, size, way):
    """A result's place, and the memory around it."""
    batch, m, n = size
    start, row, gap = {"dense": (0, 0, 0), "padded": (8, 8, 16), "odd rows": (0, 3, 0), "odd step": (0, 0, 1)}.get(
        way, (int(way == "odd start"), 0, 0)
    )
    strides = (n, batch * n, 1) if way == "interleaved" else (m * (n + row) + gap, n + row, 1)
    room = kernel.random(batch * (m * (n + row) + gap) + 64)
    return room, lambda memory: memory.as_strided(size, strides, start)


def addend_for(kernel, shape, draw):
    given = [draw.choice([size, size, 1]) for size in shape[draw.choice([0, 0, 0, 1, len(shape)]) :]]
    way = draw.choice(["dense", "transposed", "strided"]) if len(given) > 1 else "dense"
    if way == "transposed":
        return kernel.random(*given[::-1]).permute(*reversed(range(len(given))))
    return kernel.random(*given) if way == "dense" else kernel.random(*given[:-1], 2 * given[-1] + 1)[..., 1::2]


def activated(x, use_gelu):
    return functional.gelu(x, approximate="tanh" if x.is_cuda else "none") if use_gelu else x.relu()


@pytest.mark.parametrize("kind", ["normal", "lines", "few"])
def test_generated_calls_agree_with_torch_and_write_only_their_view(kernel, kind):
    draw, ways = random.Random(kind), ["dense", "padded", "odd rows", "odd step", "odd start", "interleaved"]
    for size in SIZES + LARGE * (kernel.device == "cuda"):
        stacks = operands(kernel, size, kind)
        for way, ending in [(way, ending) for way in ways for ending in ("new", "out", "in place", "in place")]:
            name = "baddbmm" if size[0] > 1 else draw.choice(["addmm", "_addmm_activation"])
            name = "addmv" if size[2] == 1 and size[1] > 1 and draw.random() < 0.5 else name
            index = {"baddbmm": ..., "addmv": (0, ..., 0)}.get(name, 0)
            a, b = stacks[0] if size[0] > 1 else stacks[0][0], stacks[1][index]
            room, view = view_in_room(kernel, size[:3], way)
            out = view(room)[index]
            addend = out if ending == "in place" else addend_for(kernel, out.shape, draw)
            scales = {"alpha": draw.choice([1, 1, -0.75, 3]), "beta": draw.choice([1, 1, 0, -1.25])}
            if scales["beta"] == 0:
                addend.fill_(torch.nan)
            options = {"use_gelu": draw.random() < 0.5} if "activation" in name else {}

            by_torch = getattr(torch, name.strip("_").removesuffix("_activation"))
            wide = addend.double(), a.double(), b.double()
            exact = activated(by_torch(*wide, **scales), **options) if options else by_torch(*wide, **scales)
            bound = 32 * 2.0**-24 * by_torch(*map(abs, wide), **{x: abs(scale) for x, scale in scales.items()})
            bound += torch.finfo(kernel.dtype).eps / 2 * exact.abs() + 1e-30
            expected_room, case = room.clone(), (size, way, ending, name, scales, options, addend.stride())

            if ending == "new":
                result = kernel(name, addend, a, b, **scales, **options)
            else:
                result = kernel(f"{name}.out", addend, a, b, **scales, **options, out=out)
                view(expected_room)[index] = out
                assert result is out
            assert result.shape == exact.shape and ((result - exact).abs() <= bound).all(), case
            assert torch.equal(room, expected_room), case


@pytest.mark.parametrize("use_gelu", [False, True])
def test_an_activation_is_as_exact_as_its_dtype_and_keeps_nan(kernel, use_gelu):
    special = [torch.nan, torch.inf, -torch.inf, 0.0, 1e-30, -1e-30, 1e30, -1e30]
    x = torch.cat([torch.tensor(special), torch.linspace(-12, 12, 200 * 128 - 8)]).view(200, 128)
    x = x.to(kernel.device, kernel.dtype)
    result = kernel("_addmm_activation", x, x.new_zeros(200, 8), x.new_zeros(128, 8).T, use_gelu=use_gelu)
    exact, finite = activated(x.double(), use_gelu), x.isfinite()
    bound = (6 * 2.0**-24 + (kernel.dtype != torch.float32) * 2.0**-8) * x.double().abs() * use_gelu
    assert ((result - exact).abs() <= bound)[finite].all()
    assert result[0, 0].isnan() and result[0, 1] == torch.inf


def test_a_scaled_gram_matrix_is_symmetric_in_a_padded_out(kernel):
    x, room = kernel.random(150, 200), kernel.random(152, 157)
    expected, out = room.clone(), room[1:151, 2:152]
    kernel("addmm.out", x[0, :1].clone(), x, x.T, beta=0, alpha=0.5, out=out)
    expected[1:151, 2:152] = out
    assert torch.equal(out, out.T) and torch.equal(room, expected)
    assert torch.equal(out, 0.5 * kernel("mm", x, x.T))
