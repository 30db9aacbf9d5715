"""Every knob's values build, on every architecture, and the cost model's picks build without spills."""

import ctypes
import random
import subprocess
from dataclasses import replace

import pytest

from cases import AS_H800, Case, call_for, code_of
from gemmsmith.codegen.build import build_all
from gemmsmith.library.request import LibraryRequest
from gemmsmith.ops.matmul.epilogue import Epilogue
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.runtime.convention import CONVENTION, Call, Library
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets.device import NOMINAL
from support import needs_nvcc

pytestmark = needs_nvcc

of, HOPPER = KernelSpec.of, NOMINAL["sm_90a"]
ANY_SHAPE = KernelSpec.for_any_shape("float32", "full", Epilogue(bias=True))
LAYER = of(1024, 8192, 8192, transpose_b=True, dynamic="m", bias=True, activation="gelu")
# Between them, these make every value of every knob legal.
SPECS = [
    of(2949, 5921, 8205, transpose_a=True, transpose_b=True),
    of(200, 300, 40_000, dtype="float16", transpose_a=True),
    of(100, 60, 70_000, dynamic="k", bias=True, activation="silu"),
    of(1000, 900, 4000, precision="tf32"),
    of(64, 32, 70_000, precision="tf32"),
    of(40, 24, 200_000),
    of(2, 72, 1 << 20, transpose_b=True),
    of(16, 4099, 4097, transpose_b=True, dtype="bfloat16"),
    ANY_SHAPE.at(Shape(1, 40, 50, 9000, transpose_b=True)),
]
PICKS = {
    "wgmma-square": ("wgmma", of(4096, 4096, 4096)),
    "wgmma-register-split": ("wgmma", of(128, 4096, 4096, transpose_b=True)),
    "wgmma-stream-k": ("wgmma", of(1536, 1536, 4096)),
    "wgmma-layer": ("wgmma", LAYER),
    "wgmma-slabs": ("wgmma", of(1024, 2048, 2048, batch=400, shared_a=True)),
    "wgmma-bfloat16": ("wgmma", of(4096, 4096, 4096, dtype="bfloat16")),
    "wgmma-symmetric": ("wgmma", of(4096, 4096, 8192, transpose_b=True, structure="symmetric")),
    "wgmma-mixed": ("wgmma", of(4096, 4096, 4096, dtype_b="bfloat16")),
    "wgmma-complex": ("wgmma", of(4096, 4096, 4096, transpose_a=True, dtype="complex64")),
    "wgmma-ranges": ("wgmma", of(512, 512, 64, batch=96, transpose_b=True, dynamic="batch,m,n")),
    "direct": ("direct", of(256, 1024, 1024, transpose_b=True, bias=True, activation="gelu")),
    "direct-any-shape": ("direct", ANY_SHAPE.at(Shape(1, 2048, 1024, 1024, transpose_a=True))),
    "mma": ("mma", of(4096, 4096, 4096)),
    "simt": ("simt", of(4096, 4096, 4096)),
    "gemv": ("gemv", of(64, 1, 1 << 20, transpose_b=True)),
}


def covering_sample(family):
    """Cases until each knob has had each of its values, and each architecture its turn. Slices are only counted."""
    draw, cases, choices = random.Random(family.family), [], dict(family.choices())
    choices["split_k"] = (*choices["split_k"][:3], choices["split_k"][-1])
    wanted = {(name, value) for name, values in choices.items() for value in values}
    devices = [device for device in NOMINAL.values() if family.suits(ANY_SHAPE, device)]
    pool = [(spec, config, set(config.knobs.items())) for spec in SPECS for config in family.legal(spec, HOPPER)]
    assert not wanted.difference(*(values for _, _, values in pool)), "no spec makes these legal"
    draw.shuffle(pool)
    while wanted or devices:
        device = devices.pop() if devices else HOPPER
        pool.sort(key=lambda choice: -len(wanted & choice[2]))
        spec, config, values = chosen = next(one for one in pool if not any(one[1].violations(one[0], device)))
        pool.remove(chosen), pool.append(chosen)
        cases.append(Case(spec, config, device))
        wanted -= values
    return cases


def check(case, folder):
    (build,) = build_all([code_of(case)], case.device.arch, folder, 1)
    assert build.library, f"{case}: {build.error}"
    assert build.registers

    # Anything else that is exported could be confused with its namesake in another kernel's library.
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", build.library], text=True)
    exported = ["convention", "launch", "workspace_bytes", *["packed_bytes"] * case.config.packs]
    exported += ["takes_extras"] * case.spec.takes_extras
    assert set(symbols.split()) == {f"gemmsmith_{name}" for name in exported}

    library, call = Library(str(build.library)), Call(**call_for(case.spec))
    assert ctypes.CDLL(str(build.library)).gemmsmith_convention() == CONVENTION
    assert library.workspace_bytes(ctypes.byref(call)) == case.config.workspace_bytes(case.spec.real, case.device), case
    return build


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "cpu"])
def test_every_value_of_every_knob_builds(family, tmp_path):
    for case in covering_sample(FAMILIES[family]):
        check(case, tmp_path)


@pytest.mark.parametrize(("family", "spec"), PICKS.values(), ids=PICKS)
def test_the_cost_models_pick_does_not_spill(family, spec, tmp_path):
    assert check(Case(spec, next(iter(ranked_configs(spec, HOPPER, family))), HOPPER), tmp_path).spill_bytes == 0


@pytest.mark.parametrize("precision", ["full", "tf32"])
def test_a_kernel_whose_tiles_leave_by_tma_is_not_serialised(precision, tmp_path):
    spec = KernelSpec.for_any_shape("float32", precision, Epilogue(bias=True)).at(Shape(1, 999, 999, 999))
    config = next(x for x in ranked_configs(spec, HOPPER, "wgmma") if x.stores_in_bulk(spec) and not x.stream_k)
    check(Case(spec, config, HOPPER), tmp_path)


def test_a_librarys_kernel_for_symmetric_products_builds(tmp_path):
    spec = LibraryRequest("bfloat16").specs("cuda")[1].at(Shape(1, 4096, 4096, 4096, transpose_b=True))
    check(Case(spec, next(iter(ranked_configs(spec, HOPPER, "wgmma"))), HOPPER), tmp_path)


def test_a_kernel_for_an_h100_plans_its_repair_for_the_card_that_runs_it(tmp_path, monkeypatch):
    """In float32, repair cuts a long k into more slices, whose sums show in the workspace."""
    spec, config = of(256, 384, 1 << 18), FAMILIES["wgmma"](stage_split=1, stages=5, promote_every=1, split_k=11)
    fast, slow = (config.workspace_bytes(spec, replace(HOPPER, name=name)) for name in ("NVIDIA H100", "NVIDIA H800"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", AS_H800)
    (build,) = build_all([code_of(Case(spec, config, HOPPER))], HOPPER.arch, tmp_path, 1)
    library, calls = Library(str(build.library)), [Call(**call_for(spec), device=device) for device in range(4)]
    assert [library.workspace_bytes(ctypes.byref(call)) for call in calls] == [slow, slow, fast, slow] and fast < slow


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_the_general_kernel_builds_for_other_gpus_than_its_folders(arch, tmp_path):
    source = code_of(Case(ANY_SHAPE, ANY_SHAPE.general(HOPPER)[1], HOPPER))
    (build,) = build_all([source], arch, tmp_path, 1)
    assert build.library, build.error
    assert build.spill_bytes == 0
