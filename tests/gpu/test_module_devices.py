"""A generated module and the devices and dtypes that it meets."""

import pytest
import torch
from module_support import (
    EACH_ONCE,
    K,
    M,
    N,
    assert_product,
    check_with_gradients,
    import_anew,
    normal,
    operands,
    ragged,
    warnings_of,
)

from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.runtime.cache import cached_library
from support import arch_of, emit

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def module(make_module):
    return ragged(make_module, "cuda")


@pytest.fixture
def other_arch():
    """One whose binaries this GPU cannot run."""
    return "sm_90a" if arch_of("cuda").startswith("sm_8") else "sm_80"


def test_another_architecture_runs_the_general_kernel_with_one_warning(other_arch, tmp_path):
    module = import_anew(emit(tmp_path, f"{M}x{K}", f"{K}x{N}", other_arch))
    with warnings_of(module) as said:
        for _ in range(2):
            check_with_gradients(module.matmul, *operands("cuda"))
    assert len(said) == 1
    assert f"is on {arch_of('cuda')}, but the winners are for {other_arch}" in said[0]
    assert (module.which(*operands("cuda")), module.launches) == ("general", {"general": 6})


def test_a_refused_launch_is_raised_and_harms_no_later_one(module, other_arch):
    (a, b), kernel = operands("cuda"), module._kernels.kernels["general"].builds()[0]
    with pytest.raises(RuntimeError, match="could not be launched"):
        Launcher(kernel, cached_library(kernel.source, other_arch))(a, b, a.new_empty(M, N))
    assert_product(module.matmul(a, b), a, b)
    assert module.launches == {"forward": 1}


def test_matmul_refuses_cpu_tensors(module):
    a, b = operands("cuda")
    with pytest.raises(ValueError, match="expected cuda tensors, got one on cpu"):
        module.matmul(a, b.cpu())
    assert not module.launches


@pytest.mark.parametrize("home_of_b", ["cpu", "cuda"])
def test_model_moves_cpu_inputs(module, home_of_b):
    a, b = operands("cpu", grad=True)[0], operands(home_of_b, grad=True)[1]
    c = module.ModelNew()(a, b)
    c.sum().backward()
    assert c.is_cuda
    assert_product(c, a.cuda(), b.cuda())
    assert_product(a.grad, torch.ones(M, N), b.cpu().T)
    assert b.grad.device == b.device
    assert module.launches == EACH_ONCE


@pytest.mark.parametrize(
    ("dtype", "launches"), [(torch.bfloat16, EACH_ONCE), (torch.float16, {"general": 3})], ids=["its_own", "another"]
)
def test_a_16_bit_module_under_autocast(make_module, dtype, launches):
    module = ragged(make_module, "cuda", dtype="bfloat16")
    (a, b), grad = operands("cuda", grad=True), normal("cuda", (M, N))[0].to(dtype)
    with pytest.raises(TypeError, match=r"expected torch\.bfloat16 tensors, got torch\.float32"):
        module.matmul(a, b)
    with warnings_of(module) as said:
        with torch.autocast("cuda", dtype):
            c = module.matmul(a, b)
        c.backward(grad)
    assert c.dtype is dtype
    assert_product(c, a.to(dtype), b.to(dtype))
    assert_product(a.grad, grad, b.to(dtype).T, dtype)
    assert_product(b.grad, a.to(dtype).T, grad, dtype)
    assert len(said) == (dtype is not torch.bfloat16)
    assert module.launches == launches


def test_a_16_bit_module_serves_other_sizes(make_module):
    module = ragged(make_module, "cuda", dtype="bfloat16")
    with warnings_of(module) as said:
        check_with_gradients(module.matmul, *(x.bfloat16() for x in normal("cuda", (3, 37, 52), (52, 45))))
    assert ["--dtype bfloat16" in message for message in said] == [True]
    assert module.launches == {"general": 3}


@needs_two_gpus
@pytest.mark.filterwarnings("ignore:.*the winners are for")
def test_the_tensors_device_serves_and_the_current_one_stays(module):
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        check_with_gradients(module.matmul, *operands(device))
        assert torch.cuda.current_device() == 0
    alike = torch.cuda.get_device_capability(0) == torch.cuda.get_device_capability(1)
    assert module.launches == (dict.fromkeys(EACH_ONCE, 3) if alike else EACH_ONCE | {"general": 6})


@needs_two_gpus
def test_operands_on_two_gpus_are_refused(module):
    with pytest.raises(ValueError, match="expected tensors on one device"):
        module.matmul(operands("cuda:0")[0], operands("cuda:1")[1])
    assert not module.launches
