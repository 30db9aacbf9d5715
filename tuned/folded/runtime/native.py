"""Puts a module's functions on the native path, once that has been built."""

import ctypes
import time

import torch
from torch import Tensor

from .decider import Decider
from .layer import Layer
from .packed import Packed
from .product import Product, is_plain, is_traced, is_transformed, no_shortcut
from .native_build import NativeBuild, hidden_from_dynamo

# A loop that makes this many calls in this time is limited by the host, or is being timed. It waits for the build.
LOOP_CALLS, LOOP_S = 200, 0.1


class Native:
    """What a folder has and an export lacks: the native path, and weights that stay packed."""

    def __init__(self, code: str, product: Product, layer: Layer | None = None) -> None:
        self.product, self.build = product, NativeBuild(code)
        self.decider, self.packed = Decider(product, layer), Packed(product.kernels)
        self.library: ctypes.PyDLL | None = None
        self.calls, self.since = 0, 0.0
        product.shortcuts.update(matmul=self.meanwhile, layer=self.meanwhile, gated=self.meanwhile)

    def keep_packed(self, *weights: Tensor | torch.nn.Module) -> None:
        """Has calls that record no gradient pack these weights once, and again only when they have changed."""
        first = self.product.kernels.lender is None
        self.packed.keep(weights)
        if first:
            self.forget()

    def drop_packed(self, *weights: Tensor | torch.nn.Module) -> None:
        """Frees their packed copies, and has them packed on every call again."""
        self.packed.drop(weights)

    @hidden_from_dynamo
    def meanwhile(self, a: object, *others: object) -> None:
        """Counts calls until there are shortcuts. A GPU's kernels take long to build too, so it joins them."""
        if not (isinstance(a, Tensor) and is_plain(a)) or is_traced() or is_transformed():
            return
        self.calls += 1
        if self.calls == 1:
            if not self.adopt() and a.is_cuda:
                self.build.start()
        elif self.calls == 2:  # the first has built the kernels
            self.since = time.monotonic()
        elif self.calls % LOOP_CALLS == 0:
            hurried, self.since = time.monotonic() - self.since < LOOP_S, time.monotonic()
            if hurried or not self.build.start().is_alive():
                self.go_native()

    def go_native(self) -> bool:
        """Waits for the native path to be built, if it must be. Returns whether calls take it from now on."""
        if self.library is None and not self.adopt():
            self.build.start().join()
            if not self.adopt():
                self.product.shortcuts.update(dict.fromkeys(self.product.shortcuts, no_shortcut))
        return self.library is not None

    def adopt(self) -> bool:
        if library := self.build.load():
            self.library = library
            self.forget()
        return self.library is not None

    def forget(self) -> None:
        """Has every kind of call decided again."""
        self.product.kernels.routes.clear()
        if self.library:
            make, kernels = self.library.gemmsmith_shortcut, ctypes.py_object(self.product.kernels)
            self.decider.shortcuts = made = {
                name: make(ctypes.py_object(hidden_from_dynamo(decide)), kernels)
                for name, decide in self.decider.by_name().items()
            }
            self.product.shortcuts.update(made)
