"""Shows every matrix product to a Python function.

The hook sits below autograd and autocast, so it sees every product that really runs, as it runs, on any thread. Its
dispatch key is BackendSelect, the last before a device's own, so kernels that others register there stay in place.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.matmul.serving.sites import SITES, Operands, Site, describe
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.serving.workload import Signature

# Its last argument is a call that leaves the work to torch.
Handler = Callable[[Site, Signature, Operands, Callable[[], Tensor]], Tensor]

Key = torch._C.DispatchKey
BELOW_HOOK = torch._C._dispatch_keyset_full_after(Key.BackendSelect)
DEVICE_TYPES = {Key.CPU: "cpu", Key.CUDA: "cuda"}

_inside = threading.local()  # torch's bmm may loop over addmm, which must not count again


def new_library(kind: str, namespace: str) -> Any:
    """torch.library.Library would be destroyed at exit before some of the program's own handlers have run."""
    return torch._C._dispatch_library(kind, namespace, "", __file__, 0)


def stand_in(site: Site, device_types: Collection[str], handle: Handler) -> Callable[..., Tensor]:
    operator, _, variant = site.overload.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, operator), variant or "default").redispatch

    @hidden_from_dynamo
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        below = keys & BELOW_HOOK
        by_torch = functools.partial(redispatch, below, *arguments, **options)
        device = DEVICE_TYPES.get(below.highestPriorityTypeId(), "")  # or sparse, meta and so on
        if device not in device_types or getattr(_inside, "product", False):
            return by_torch()
        operands = Operands.of(site, arguments, options)
        try:
            _inside.product = True
            product = describe(site, operands, device)
            return handle(site, product, operands, by_torch) if product else by_torch()
        finally:
            _inside.product = False

    return kernel


@contextlib.contextmanager
def intercepted(handle: Handler, device_types: Collection[str] = ("cpu", "cuda")) -> Iterator[None]:
    """For the length of the block, in the whole process."""
    library = new_library("IMPL", "aten")
    try:
        for site in SITES:
            library.impl(site.overload, "BackendSelect", stand_in(site, device_types, handle), True)
        yield
    finally:
        library.reset()
