"""Shows every call of some sites to a Python function.

The hook sits below autograd and autocast, so it sees every call that really runs, as it runs, on any thread. Its
dispatch key is BackendSelect, the last before a device's own, so kernels that others register there stay in place.
For a composite site it takes the place of torch's decomposition.
"""

import contextlib
import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from gemmsmith.runtime.native_build import hidden_from_dynamo
from gemmsmith.serving.sites import BaseSite, Handler, sites_of

Key = torch._C.DispatchKey
BELOW_HOOK = torch._C._dispatch_keyset_full_after(Key.BackendSelect)
BELOW_AUTOGRAD = torch._C._after_ADInplaceOrView_keyset.remove(Key.BackendSelect)
DEVICE_TYPES = {Key.CPU: "cpu", Key.CUDA: "cuda"}

_inside = threading.local()  # torch's bmm may loop over addmm, which must not count again
_kernels: deque[object] = deque(maxlen=1024)  # those of the last few dozen blocks


def new_library(kind: str, namespace: str) -> Any:
    """torch.library.Library would be destroyed at exit before some of the program's own handlers have run."""
    return torch._C._dispatch_library(kind, namespace, "", __file__, 0)


def outlive_block(site: BaseSite, key: str = "BackendSelect") -> None:
    """torch frees a kernel as it is unregistered, though another thread may be in it, waiting for the GIL."""
    _kernels.append(torch.library.get_kernel(site.aten, "CPU" if site.composite else key))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Calls on this thread are part of one that is counted already."""
    before, _inside.call = getattr(_inside, "call", False), True
    try:
        yield
    finally:
        _inside.call = before


def stand_in(site: BaseSite, device_types: Collection[str], handle: Handler) -> Callable[..., Any]:
    hand_on = torch.library.get_kernel(site.aten, "CPU").call_boxed if site.composite else site.aten.redispatch

    @hidden_from_dynamo
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        below = keys & (BELOW_AUTOGRAD if site.composite else BELOW_HOOK)
        by_torch = functools.partial(hand_on, keys if site.composite else below, *arguments, **options)
        device = DEVICE_TYPES.get(below.highestPriorityTypeId(), "")  # or sparse, meta and so on
        if device not in device_types or getattr(_inside, "call", False) or (site.composite and may_be_dual()):
            return by_torch()
        x = site.bind(arguments, options)
        if site.only_dtype and x[0].dtype is not site.only_dtype:
            return by_torch()
        try:
            _inside.call = not (site.composite or site.has_parts)
            call = site.describe(x, device)
            return handle(site, call, x, by_torch) if call else by_torch()
        finally:
            _inside.call = False

    return kernel


def may_be_dual() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


@contextlib.contextmanager
def intercepted(handle: Handler, device_types: Mapping[str, Collection[str]]) -> Iterator[None]:
    """For the length of the block, in the whole process. `device_types` is by operator."""
    library = new_library("IMPL", "aten")
    try:
        for op, kinds in device_types.items():
            for site in sites_of(op):
                key = "CompositeImplicitAutograd" if site.composite else "BackendSelect"
                with warnings.catch_warnings(action="ignore"):  # that a kernel takes another's place
                    library.impl(site.overload, key, stand_in(site, kinds, handle), True)
                outlive_block(site)
        yield
    finally:
        library.reset()
