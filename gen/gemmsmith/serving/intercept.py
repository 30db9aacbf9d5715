"""Shows every call of some sites to a Python function.

The hook sits below autograd and autocast, so it sees every call that really runs, as it runs, on any thread. Its
dispatch key is BackendSelect, the last before a device's own, so kernels that others register there stay in place.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from gemmsmith.protocol.operator import BaseCall
from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.serving.sites import BaseSite, sites_of

# Its last argument is a call that leaves the work to torch.
Handler = Callable[[BaseSite, BaseCall, Any, Callable[[], Any]], Any]

Key = torch._C.DispatchKey
BELOW_HOOK = torch._C._dispatch_keyset_full_after(Key.BackendSelect)
BELOW_AUTOGRAD = torch._C._after_ADInplaceOrView_keyset.remove(Key.BackendSelect)
DEVICE_TYPES = {Key.CPU: "cpu", Key.CUDA: "cuda"}

_inside = threading.local()  # torch's bmm may loop over addmm, which must not count again
_kernels: deque[object] = deque(maxlen=1024)  # those of the last few dozen blocks


def new_library(kind: str, namespace: str) -> Any:
    """torch.library.Library would be destroyed at exit before some of the program's own handlers have run."""
    return torch._C._dispatch_library(kind, namespace, "", __file__, 0)


def outlive_block(overload: str, key: str) -> None:
    """torch frees a kernel as it is unregistered, though another thread may be in it, waiting for the GIL."""
    _kernels.append(torch.library.get_kernel(f"aten::{overload}", key))


def stand_in(site: BaseSite, device_types: Collection[str], handle: Handler) -> Callable[..., Any]:
    hand_on, reaching = (site.aten._op_dk, BELOW_AUTOGRAD) if site.composite else (site.aten.redispatch, BELOW_HOOK)

    @hidden_from_dynamo
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        below = keys & reaching
        by_torch = functools.partial(
            hand_on, Key.CompositeImplicitAutograd if site.composite else below, *arguments, **options
        )
        device = DEVICE_TYPES.get(below.highestPriorityTypeId(), "")  # or sparse, meta and so on
        if device not in device_types or getattr(_inside, "call", False):
            return by_torch()
        x = site.bind(arguments, options)
        try:
            _inside.call = not site.composite
            call = site.describe(x, device)
            return handle(site, call, x, by_torch) if call else by_torch()
        finally:
            _inside.call = False

    return kernel


@contextlib.contextmanager
def intercepted(handle: Handler, device_types: Mapping[str, Collection[str]]) -> Iterator[None]:
    """For the length of the block, in the whole process. `device_types` is by operator."""
    library = new_library("IMPL", "aten")
    try:
        for op, kinds in device_types.items():
            for site in sites_of(op):
                for key in ("BackendSelect", *("AutogradCPU", "AutogradCUDA") * site.composite):
                    library.impl(site.overload, key, stand_in(site, kinds, handle), True)
                    outlive_block(site.overload, key)
        yield
    finally:
        library.reset()
