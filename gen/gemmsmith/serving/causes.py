"""Says in plain words why a block or a run gained next to nothing."""

import os
import sys
from collections import Counter
from collections.abc import Mapping

from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.providers import ANOTHER_DEVICE, ANOTHER_PRECISION, LIBRARY_LOSES, NOT_TUNED
from gemmsmith.serving.workload import NO_KERNELS

CPP_WRAPPER = (
    "code that Inductor compiled with cpp_wrapper calls torch's kernels directly, so its products are not seen"
)


def has_cpp_wrapper_code() -> bool:
    """Whether this process has loaded any. Inductor is not imported for the question."""
    loader = getattr(sys.modules.get("torch._inductor.codecache"), "CppWrapperCodeCache", None)
    return bool(loader and loader.cache)


def why_nothing_was_seen(device_types: tuple[str, ...]) -> str:
    if has_cpp_wrapper_code():
        return CPP_WRAPPER
    return (
        f"no matrix product was seen on {' or '.join(device_types)} in this process. A child's products are not"
        " counted here. Convolutions, flash and cuDNN attention, replays of CUDA graphs, and code from Inductor's"
        " max-autotune or cpp_wrapper are not seen"
    )


def what_allows_tf32() -> str:
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "1":
        return "by NVIDIA_TF32_OVERRIDE=1"
    if os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1":
        return "by default under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1, until the program sets another precision"
    return "by torch.set_float32_matmul_precision or torch.backends.cuda.matmul"


def explained(product: BaseCall, reason: str) -> str:
    """Where the dtype or the precision is behind a reason, it is named."""
    if reason == LIBRARY_LOSES:
        return "torch is as fast or faster at these sizes"
    if reason not in (NOT_TUNED, ANOTHER_DEVICE, ANOTHER_PRECISION, NO_KERNELS):
        return reason
    if product.precision == "tf32":
        return (
            f"TF32 is allowed ({what_allows_tf32()}), and no kernel here was measured against TF32 for these products"
        )
    if product.precision != "full":
        return f"torch is set to multiply float32 in {product.precision} (see torch.set_float32_matmul_precision)"
    if reason == NO_KERNELS:
        return f"there are no kernels for {product.dtype} on {product.device}"
    if reason == NOT_TUNED:
        return f"nothing here was tuned for these {product.dtype} {product.plural}"
    return reason


def main_cause(left: Mapping[tuple[BaseCall, str], int]) -> str:
    """The one that left the most FLOPs with torch. `left` holds calls by product and reason."""
    flops: Counter[str] = Counter()
    for (product, reason), calls in left.items():
        flops[explained(product, reason)] += calls * product.flops
    return max(flops, key=flops.__getitem__)
