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
    count, dtype = (2 * count, "float32") if dtype == "complex64" else (count, dtype)
    values = generator.standard_normal(count).astype(np.float32)
    values[generator.random(count) < 0.9] *= 2.0**-40
    values[count // 2] = np.inf
    stored = {"float32": values, "float16": values.astype(np.float16), "bfloat16": values.view(np.uint16)[1::2]}[dtype]
    return allocate(stored.nbytes, stored)


def launch(fields, path, formats, call):
    generator, size = np.random.default_rng(0), {"float32": 4, "complex64": 8}.get(formats[2], 2)
    batch, m, n, k = (call[name] for name in ("batch", "m", "n", "k"))
    call["a"] = operand((1 if call["shared_a"] else batch) * m * k, formats[0], generator)
    call["b"] = operand((1 if call["shared_b"] else batch) * n * k, formats[1], generator)
    call["bias"], call["activate"], call["symmetric"] = operand(n, formats[2], generator), 1, m == n
    call["c"], call["sums"] = allocate(batch * m * n * size), allocate(batch * m * n * size)

    def packed():
        return struct.pack(f"{len(fields)}q", *(call.get(name, 0) for name in fields))

    library = ctypes.CDLL(path)
    library.gemmsmith_workspace_bytes.restype, library.gemmsmith_launch.restype = ctypes.c_int64, ctypes.c_char_p
    call["workspace"] = allocate(library.gemmsmith_workspace_bytes(packed()))
    assert library.gemmsmith_launch(packed()) is None
    if hasattr(library, "gemmsmith_packed_bytes"):  # and with operands that stay packed
        library.gemmsmith_packed_bytes.restype, layout = ctypes.c_int64, ctypes.byref(ctypes.c_int64())
        for side, name in enumerate(("packed_a", "packed_b")):
            call[name] = allocate(library.gemmsmith_packed_bytes(packed(), ctypes.c_int64(side), layout))
        assert library.gemmsmith_launch(packed()) is None
    if hasattr(library, "gemmsmith_takes_extras"):  # and in place, in padded rows that start one element in
        ldc, half = n + 3, struct.unpack("q", struct.pack("d", 0.5))[0]
        c = operand((batch * m - 1) * ldc + n + 1, formats[2], generator) + size
        call |= {"extras": 1, "alpha": half, "beta": half, "rectifier": 2, "c": c, "c_step": m * ldc, "ldc": ldc}
        call |= {"addend": c, "addend_step": m * ldc, "addend_row": ldc, "addend_column": 1}
        assert library.gemmsmith_launch(packed()) is None
    assert driver.cuCtxSynchronize() == 0


if __name__ == "__main__":
    context = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    fields, jobs = json.load(sys.stdin)
    for job in jobs:
        launch(fields, *job)
    print(f"launched {len(jobs)}")
