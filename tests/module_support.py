"""What the tests of generated modules share: one ragged problem, and comparisons with float64."""

import contextlib
import importlib.util
import math
import subprocess
import sys
import uuid
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from gemmsmith.ops.matmul.runtime.product import no_shortcut
from support import arch_of

M, N, K = 203, 141, 270
UNIT = 2.0**-24  # one float32 rounding
EACH_ONCE = {"forward": 1, "grad_a": 1, "grad_b": 1}
PATHS = ("native", "ctypes")

expects_general = pytest.mark.filterwarnings("ignore:.*general kernel")


def family_for(device):
    """wgmma where it runs: it has a workspace, several launches and a tensor map, so the most that can go wrong."""
    return "wgmma" if arch_of(device) == "sm_90a" else None


def ragged(make_module, device, transpose_a=False, transpose_b=False, **options):
    """The module for (M, K) @ (K, N)."""
    a, b = f"{K}x{M}" if transpose_a else f"{M}x{K}", f"{N}x{K}" if transpose_b else f"{K}x{N}"
    layouts = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return make_module(device, a, b, family=family_for(device), **layouts, **options)


def normal(device, *shapes, seed=0, grad=False):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_(grad) for shape in shapes]


def operands(device, **options):
    return normal(device, (M, K), (K, N), **options)


def exact(*tensors):
    """float64 leaves with the same values."""
    return [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def assert_sums(got, want, magnitudes, terms, dtype=None):
    """Twice what `terms` float32 roundings usually add up to, then one rounding if the result is 16-bit."""
    dtype = dtype or got.dtype
    last_rounding = 0 if dtype is torch.float32 else torch.finfo(dtype).eps / 2
    bound = 2 * max(16, math.sqrt(terms)) * UNIT * magnitudes + last_rounding * want.abs()
    assert got.shape == want.shape
    excess = (got.detach().double() - want).abs() - bound
    assert (excess <= 0).all(), f"an error is {excess.max()} past its bound"


def assert_product(got, a, b, dtype=None):
    a, b = a.detach().double(), b.detach().double()
    assert_sums(got, a @ b, a.abs() @ b.abs(), a.shape[-1], dtype)


def check_with_gradients(function, a, b, grad=None):
    """function(a, b) is a @ b, and has its gradients. The operands keep their layouts."""
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    c = function(a, b)
    assert_product(c, a, b)
    grad = normal(c.device, c.shape, seed=7)[0].to(c.dtype) if grad is None else grad
    x, y = exact(a, b)
    wants = torch.autograd.grad(x @ y, (x, y), grad.double())
    x, y = exact(a.abs(), b.abs())
    magnitudes = torch.autograd.grad(x @ y, (x, y), grad.double().abs())
    for got, want, magnitude in zip(torch.autograd.grad(c, (a, b), grad), wants, magnitudes, strict=True):
        assert_sums(got, want, magnitude, c.numel() * a.shape[-1] / max(1, got.numel()))


def assert_close(gots, wants):
    """For chains of up to four products of a few hundred terms: 32 roundings each, of the largest value."""
    for got, want in zip(gots, wants, strict=True):
        assert got.shape == want.shape
        assert (got.double() - want).abs().max() <= 4 * 32 * UNIT * want.abs().max()


def same_bits(x, y):
    return torch.equal(x.detach().contiguous().view(torch.int32), y.detach().contiguous().view(torch.int32))


def forcing_repair(a, b):
    """Copies in which each row of A has a huge value that meets only zeros: the rest is below what halves hold."""
    a, b = a.detach().clone(), b.detach().clone()
    a[:, 0], b[0] = 1e15, 0
    return a, b


@contextlib.contextmanager
def warnings_of(module):
    """Yields a list that, after the block, holds the module's warnings."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.filename == module.__file__]


@contextlib.contextmanager
def on_path(path, module):
    """Within the block, the module or fused folder takes that one of PATHS."""
    with contextlib.ExitStack() as stack:
        if path == "native":
            assert module.go_native()
        else:
            for shortcuts in (part._product.shortcuts for part in getattr(module, "_parts", [module])):
                stack.enter_context(mock.patch.dict(shortcuts, dict.fromkeys(shortcuts, no_shortcut)))
        yield module


def folder_of(module):
    return Path(module.__file__).parent


def import_anew(folder):
    """Another instance of the folder's module."""
    spec = importlib.util.spec_from_file_location(f"anew_{uuid.uuid4().hex}", folder / "__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(script, cwd, **options):
    result = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=cwd, capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
