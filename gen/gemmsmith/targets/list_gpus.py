"""Prints what the driver says about each visible GPU, as JSON. probe.py runs this file as a process of its own.

Starting the driver in the user's process would fix CUDA_VISIBLE_DEVICES, and forked children could not use CUDA.
"""

import ctypes
import json

# From CUdevice_attribute in cuda.h.
ATTRIBUTES = {"major": 75, "minor": 76, "units": 16, "smem_bytes": 97}


def facts(driver: ctypes.CDLL, index: int) -> dict[str, object]:
    name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
    handle, value = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), handle)
    found: dict[str, object] = {"name": name.value.decode(), "memory_bytes": memory_bytes.value}
    for key, attribute in ATTRIBUTES.items():
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
        found[key] = value.value
    return found


if __name__ == "__main__":
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))  # stays 0 if the driver did not start
    print(json.dumps([facts(driver, index) for index in range(count.value)]))
