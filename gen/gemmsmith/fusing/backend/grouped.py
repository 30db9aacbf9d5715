"""A grouped product in float32 that can be traced, which torch's cannot."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.fusing.backend.own import OwnSite
from gemmsmith.ops.grouped.runtime.grouped_function import empty_result, register_gradients
from gemmsmith.ops.grouped.runtime.grouped_plans import padded_rows
from gemmsmith.ops.grouped.site import Site, torch_takes


class GroupedSite(OwnSite, Site):
    """It takes any strides, and gives zeros in the rows past the last offset."""

    overload, torchs = "grouped", torch.ops.aten._grouped_mm.default
    schema = "(Tensor a, Tensor b, Tensor offsets) -> Tensor"

    def describe(self, x: Any, device: str, no_tf32: bool = False) -> Any:
        return super().describe((*x, None, None), device)

    def by_torch(self, *arguments: Any, **_: Any) -> Tensor:
        *operands, offsets = arguments
        a, b = (x if torch_takes(x) else padded_rows(x.shape).allocate(x.device).copy_(x) for x in operands)
        result: Tensor = self.torchs(a, b, offsets)
        if a.ndim != b.ndim:
            places = torch.arange(result.shape[a.ndim - 2], device=a.device)
            result.masked_fill_((places[:, None] if a.ndim == 2 else places) >= offsets[-1], 0)
        return result

    def fake(self, *arguments: Any, **_: Any) -> Tensor:
        return empty_result(*arguments)

    def register_gradients(self, library: Any) -> None:
        register_gradients(self.aten)
