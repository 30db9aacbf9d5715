"""The sites of operators that the backend defines, and torch does not have."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import realize_inputs

from gemmsmith.serving.sites import BaseSite


def as_for_torchs(aten: Any) -> Callable[..., Any]:
    """A layout constraint by which an operator of ours gets the strides that Inductor would give torch's."""

    def constrain(node: fx.Node, *arguments: Any, **options: Any) -> Any:
        if theirs := lowering.maybe_layout_constraints(aten):
            ours, node.target = node.target, aten
            try:
                return theirs(node, *arguments, **options)
            finally:
                node.target = ours
        return [realize_inputs(x) if isinstance(x, ir.IRNode) else x for x in arguments], options

    return constrain


class OwnSite(BaseSite):
    """Its `aten` is the service's operator."""

    schema: str  # from the first parenthesis on
    torchs: Any = None  # the operator that it is most like

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    @cached_property
    def aten(self) -> Any:
        return getattr(getattr(torch.ops, self.namespace), self.overload).default

    @abstractmethod
    def by_torch(self, *arguments: Any, **options: Any) -> Any:
        """For a call that no kernel takes."""

    @abstractmethod
    def fake(self, *arguments: Any, **options: Any) -> Any:
        """Its results, unwritten."""

    def constrain(self, node: fx.Node, *arguments: Any, **options: Any) -> Any:
        return as_for_torchs(self.torchs)(node, *arguments, **options)

    def register_gradients(self, library: Any) -> None:
        """By default it only comes into graphs that have no autograd left in them."""
        library.impl(self.overload, "Autograd", torch.library.fallthrough_kernel, False)
