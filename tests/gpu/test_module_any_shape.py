"""A GPU module's other sizes, on the kernels for any shape that its folder carries."""

import pytest
import torch
from module_support import check_with_gradients, expects_general, folder_of, import_anew, normal, ragged

SHAPES = [(1021, 1030, 770), (1, 4096, 1027), (24, 1500, 2048), (192, 320, 70000), (3000, 5, 33)]  # m, n, k


@expects_general
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_other_sizes_and_their_gradients_run_in_the_modules_dtype(make_module, dtype, m, n, k):
    module = import_anew(folder_of(ragged(make_module, "cuda", dtype=dtype)))
    a, weight = (x.to(getattr(torch, dtype)) for x in normal("cuda", (m, k), (n, k)))
    with torch.autograd.profiler.profile() as profile:
        module.matmul(a, weight.T)
    assert not {event.name for event in profile.function_events} & {"aten::mm", "aten::mv", "aten::addmm"}
    assert len(module._kernels.launchers) == 1
    check_with_gradients(module.matmul, a, weight.T)
    assert (module.which(a, weight.T), module.launches) == ("general", {"general": 4})
    portable = module._kernels.kernels["general"].builds()
    assert all(kernel.dtype == dtype and kernel not in portable for kernel, _ in module._kernels.launchers)
