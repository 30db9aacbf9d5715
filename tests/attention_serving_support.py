"""Kernels of attention that are planted to win, and calls to compare with torch's."""

import contextlib
import ctypes

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from attention_support import step
from gemmsmith.artifact.library import Area, Library, Member
from gemmsmith.artifact.manifest import Environment, source_hash
from gemmsmith.artifact.sources import library_sources
from gemmsmith.ops.attention.spec import AttentionShape, AttentionSpec
from gemmsmith.protocol.operator import ranked_configs
from gemmsmith.targets import probe

SIZE = 64
LEAST_KEYS = 4  # below which the planted library leaves a call to torch
NOT_FUSED = (1, 1)  # as the sizes before the heads: no fused kernel of torch's takes five dimensions
M_PERTURB = -6


def plant_attention(folder, device, roles=(False, True), edit=str):
    """A library with the cost model's pick for each role, for heads of up to SIZE. `edit` changes their sources."""
    real, members = probe.describe(probe.resolve(device)), []
    for gradients in roles:
        shape = AttentionShape(4, 8, 8, 512, 512, SIZE, SIZE, False, gradients=gradients)
        spec = AttentionSpec(shape, 0.1 * (device != "cpu"), sizes=(1, SIZE))
        config = next(iter(ranked_configs(spec, real)))
        regions = [Area({"keys": (0, LEAST_KEYS - 1)}), Area({"keys": (LEAST_KEYS, 1 << 62)}, speedup=4.0)]
        members.append(Member(spec.role + real.suffix, spec, config.family, config.knobs, regions))
    sources = library_sources(members, real, "planted")
    sources |= {member.source: edit(sources[member.source]) for member in members}
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    hashes = {name: source_hash(text) for name, text in sources.items()}
    Library(folder.name, "gemmsmith tune --any-shape", real, Environment("0", "3"), 0, members, hashes).write(folder)
    return folder


@pytest.fixture(scope="session")
def library(device, tmp_path_factory):
    return plant_attention(tmp_path_factory.mktemp("attention") / "library", device)


@contextlib.contextmanager
def fresh_memory_full_of_nan(device):
    """The hook in C++ takes its memory straight from the allocator, which torch's own filling does not reach."""
    if device == "cuda":
        torch.cuda.empty_cache()
        blocks = [torch.full((size,), torch.nan, device=device) for size in (1 << 26, *[1 << 17] * 64)]
        del blocks
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)  # malloc fills with the complement of the low byte
    try:
        yield
    finally:
        ctypes.CDLL(None).mallopt(M_PERTURB, 0)


def assert_near(results, expected):
    for x, y in zip(results, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=3e-5 * max(1, y.abs().max().item()))


def seeded_step(tensors, function=attend, **options):
    """And the numbers that the generator gives next."""
    torch.manual_seed(7)
    torch.rand(5, device=tensors[0].device)
    return *step(function, *tensors, **options), torch.rand(5, device=tensors[0].device)


def split_step(function, tensors, block, inside):
    """A step of which only one pass is inside the block, and what entering that gave."""
    with block if inside == "forward" else contextlib.nullcontext() as first:
        out = function(*tensors)
    with contextlib.nullcontext(first) if inside == "forward" else block as entered:
        return step(lambda *_: out, *tensors), entered


def roles_served(stats):
    return sorted(call.role for call in stats.served.elements() if call.op == "attention")
