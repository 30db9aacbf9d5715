"""Launches kernels on allocations of their exact sizes, through the driver alone: torch would slow the sanitizer."""

import ctypes
import json
import struct
import sys

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")


def allocate(size_bytes, content=None):
    address = ctypes.c_uint64()
    if size_bytes:
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size_bytes)) == 0
    if content is not None:
        assert driver.cuMemcpyHtoD_v2(address, content.tobytes(), ctypes.c_size_t(size_bytes)) == 0
    return address.value


def operand(count, dtype, generator):
    """Zeros, tiny values and one Inf, so that some patches are repaired one output at a time and some whole."""
    values = generator.standard_normal(count).astype(np.float32)
    values[generator.random(count) < 0.9] *= 2.0**-40
    values[count // 2] = np.inf
    stored = {"float32": values, "float16": values.astype(np.float16), "bfloat16": values.view(np.uint16)[1::2]}[dtype]
    return allocate(stored.nbytes, stored)


def launch(layout, path, g):
    generator, size = np.random.default_rng(0), 4 if g["dtype"] == "float32" else 2
    batch, m, n, k = (g[name] for name in ("batch", "m", "n", "k"))
    a = operand((1 if g["shared_a"] else batch) * m * k, g["dtype"], generator)
    b = operand((1 if g["shared_b"] else batch) * n * k, g["dtype"], generator)
    pointers = (a, b, operand(n, g["dtype"], generator), allocate(batch * m * n * size), allocate(batch * m * n * size))
    fields = (*pointers, 0, 0, 1, batch, m, n, k, g["transpose_a"], g["transpose_b"], g["shared_a"], g["shared_b"], 1)
    library = ctypes.CDLL(path)
    library.gemmsmith_workspace_bytes.restype, library.gemmsmith_launch.restype = ctypes.c_int64, ctypes.c_char_p
    workspace = allocate(library.gemmsmith_workspace_bytes(struct.pack(layout, 0, *fields)))
    assert library.gemmsmith_launch(struct.pack(layout, workspace, *fields)) is None
    assert driver.cuCtxSynchronize() == 0


if __name__ == "__main__":
    context = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    layout, jobs = json.load(sys.stdin)
    for path, gemm in jobs:
        launch(layout, path, gemm)
    print(f"launched {len(jobs)}")
