"""Sends a call of torch's to its mirror: an operator with the same arguments, which is served as under `use`.

So the kernel is chosen anew for each size, and a size at which torch is faster goes to torch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from gemmsmith.fusing.backend.fused import Jobs
from gemmsmith.fusing.backend.service import DEVICE_TYPES, Service
from gemmsmith.fusing.backend.sizes import example, is_dense, scales_of, varies
from gemmsmith.fusing.nodes import val
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving import builds
from gemmsmith.serving.providers import NOT_TUNED, Pick, first_that_works
from gemmsmith.serving.sites import BaseSite

# Under checkpointing, an operator that draws random numbers is an argument of one of these, at this place.
WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1, "graphsafe_run_with_rng_state": 0}
NO_LIBRARY = "there is no library for this dtype, precision and device"


class Choice(NamedTuple):
    call: BaseCall
    picks: list[Pick] | str  # or why torch keeps it


def place_of_operator(node: fx.Node) -> int | None:
    return WRAPPERS.get(node.target.name()) if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def operator_of(node: fx.Node) -> Any:
    return node.target if (place := place_of_operator(node)) is None else node.args[place]


def redirect(node: fx.Node, service: Service) -> None:
    mirror = service.mirrors[operator_of(node)]
    if (place := place_of_operator(node)) is None:
        node.target = mirror
    else:
        node.update_arg(place, mirror)


def choices(node: fx.Node, service: Service) -> Iterator[Choice]:
    """At the sizes of this run, and then at others if they vary. None if the call is not one of our sites'."""
    place = place_of_operator(node)
    arguments = node.args if place is None else node.args[place + 1 :]
    given = fx.map_arg((arguments, {key: x for key, x in node.kwargs.items() if key != "rng_state"}), val)
    return choices_for(service.sites[operator_of(node)], given, service)


def choices_for(site: BaseSite, given: tuple[Any, Any], service: Service) -> Iterator[Choice]:
    """The same, for traced arguments and keywords."""
    tensors = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
    if not all(is_dense(x) and x.device.type in DEVICE_TYPES for x in tensors):
        return
    for scale in scales_of(tensors):
        if choice := choice_for(site, site.bind(*example(given, scale)), service):
            yield choice


def choice_for(site: BaseSite, x: Sequence[Any], service: Service) -> Choice | None:
    if site.only_dtype not in (None, x[0].dtype) or not (call := site.describe(x, x[0].device.type)):
        return None
    if call.obstacle:
        return Choice(call, call.obstacle)
    providers = service.providers(call, x[0].device)
    picks: list[Pick] | str = first_that_works(providers, call, site.shapes(call, x), list)
    return Choice(call, NO_LIBRARY if picks == NOT_TUNED else picks)


def is_taken(site: BaseSite, operands: Sequence[torch.Tensor], service: Service) -> BaseCall | None:
    """The call on these traced tensors, if we would take it at some size."""
    return next((x.call for x in choices_for(site, (operands, {}), service) if not isinstance(x.picks, str)), None)


def linear_taken(rows: Sequence[Any], weight: torch.Tensor, service: Service) -> BaseCall | None:
    """The same for a linear layer, whose input has these leading sizes."""
    with weight.fake_mode:  # type: ignore[attr-defined]
        terms = math.prod(weight.shape[1:])
        operands = weight.new_empty(math.prod(rows), terms), weight.new_empty(weight.shape[0], terms).T
    return is_taken(service.sites[torch.ops.aten.mm.default], operands, service)


def builds_for(choice: Choice) -> list[builds.BuildJob]:
    return [] if isinstance(choice.picks, str) else [*map(builds.build_of, choice.picks)]


def jobs_for(node: fx.Node, found: Sequence[Choice]) -> Jobs:
    picks = [pick for one in found if not isinstance(one.picks, str) for pick in one.picks]
    kinds = {(x.provider, x.kernel.spec, x.kernel.spec.variant(x.shape)): x for x in picks}
    alike = [x._replace(kernel=one) for x in kinds.values() for one in x.provider.kernels if one.spec == x.kernel.spec]
    later = alike if varies(*map(val, node.all_input_nodes)) else []
    return Jobs(builds_for(found[0]), [*map(builds.build_of, later)])
