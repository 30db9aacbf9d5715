"""What Inductor runs on each forward and backward graph, before its own passes."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.fusing.backend import encoder, joining, mirrors, sharing
from gemmsmith.fusing.backend.explanation import note
from gemmsmith.fusing.backend.forcing import kind_of
from gemmsmith.fusing.backend.fused import Jobs, jobs_for
from gemmsmith.fusing.backend.gains import Product, Ratings
from gemmsmith.fusing.backend.mirrors import Choice
from gemmsmith.fusing.backend.scratch import PRODUCTS, merge_operands
from gemmsmith.fusing.backend.search import Search
from gemmsmith.fusing.backend.service import Service, services
from gemmsmith.fusing.backend.splicing import splice
from gemmsmith.fusing.graph_pass import Group
from gemmsmith.fusing.nodes import name_of, product, val
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.problem import REAL_FORMATS
from gemmsmith.runtime.toolchain import find_compiler

PACKAGE = Path(__file__).parents[2]
UNSERVED = re.compile("scaled_dot_product|attention|grouped_mm|scaled_mm|int_mm|transformer_encoder|rnn|convolution")
VARIES = "its sizes vary, and each call goes to the faster side"
JOINED = "it writes the three gradients side by side"
CASTS = ("to", "to_copy", "clone", "convert_element_type")


@functools.cache
def code_digest() -> bytes:
    """Of all that decides what becomes of a graph. A kernel's source is rendered when it is needed."""
    files = (path for folder in ("fusing", "ops", "serving") for path in (PACKAGE / folder).rglob("*.py"))
    return get_hash_for_files(tuple(sorted(map(str, files))))


@dataclass
class InductorPass(CustomGraphPass):
    """Inductor copies its settings, so this holds only names."""

    setting: ClassVar[str] = "post_grad_custom_pre_pass"
    namespace: str
    circumstances: str
    earlier: Any  # the passes that the program has put in this place

    @property
    def others(self) -> Sequence[Any]:
        return self.earlier if isinstance(self.earlier, list | tuple) else [self.earlier] * bool(self.earlier)

    def uuid(self) -> Any:
        theirs = [one.uuid() if isinstance(one, CustomGraphPass) else None for one in self.others]
        return None if None in theirs else (code_digest(), self.namespace, self.circumstances, *theirs)

    def __call__(self, graph: fx.Graph) -> None:
        for one in self.others:
            one(graph)
        with _disable_current_modes(), unset_fake_temporarily():
            self.run(graph, services[self.namespace])

    def run(self, graph: fx.Graph, service: Service) -> None:
        Taking(graph, service).run()


def is_librarys(choice: Choice) -> bool:
    return not isinstance(choice.picks, str) and choice.picks[0].kernel.spec.any_shape


def written_name(step: fx.Node) -> str:
    """Of the operator that it was decomposed from, unless that is a whole layer."""
    name = getattr(step.meta.get("original_aten"), "_opname", None)
    return name_of(step) if name in (None, encoder.LAYER._opname) else str(name).strip("_")


@dataclass
class Taking:
    """One run of the pass."""

    graph: fx.Graph
    service: Service
    jobs: list[Jobs] = field(default_factory=list)
    ratings: dict[Any, Ratings] = field(default_factory=dict)

    def run(self) -> None:
        calls = [x for x in self.graph.nodes if x.op == "call_function"]
        served = (x for x in calls if mirrors.operator_of(x) in self.service.sites)
        choices = {x: found for x in served if (found := list(mirrors.choices(x, self.service)))}
        for node in calls:
            if node not in choices and UNSERVED.search(name := getattr(mirrors.operator_of(node), "__name__", "")):
                note(
                    node,
                    name.removesuffix(".default"),
                    0,
                    reason="there are no kernels for this operator, or in this dtype",
                )
        products = {x: one for x in choices if x.target in PRODUCTS and (one := self.product(x, choices[x][0]))}
        remarks = self.take_chains(products) if products else {}
        ours = {x: one for x, one in products.items() if not x._erased and is_librarys(choices[x][0])}
        for siblings in sharing.families(ours, self.service.force):
            self.take_siblings(siblings, products)
        for node, found in choices.items():
            if not node._erased:
                self.take_alone(node, found, remarks.get(node, ""))
        self.service.build_aside(self.jobs)

    def product(self, node: fx.Node, choice: Choice) -> Product | None:
        """None if it can take no chain."""
        call, where = choice.call, val(node).device
        if not isinstance(call, Signature) or call.obstacle:
            return None
        device = self.service.kernels_for(where).device
        libraries = self.service.libraries(where).values()
        library = next((x for x in libraries if (x.spec.op, *kind_of(x.spec)) == (call.op, *kind_of(call))), None)
        if call.dtype not in REAL_FORMATS or not (library or self.service.force) or not find_compiler(device.arch):
            return None
        ratings = self.ratings.setdefault((id(library), device), Ratings(library, device)) if library else None
        return Product(call, device, 1.0 if isinstance(choice.picks, str) else choice.picks[0].ratio, ratings)

    def take_chains(self, products: dict[fx.Node, Product]) -> dict[fx.Node, str]:
        """Returns remarks on the products that have got none."""
        merge_operands(self.graph)
        with torch._guards.tracing(None):
            search = Search(self.graph, products, self.service.force)
            groups = search.fused()
        for group in groups:
            self.account_for(group, search)
        splice(groups, search, self.service.fused)
        return search.remarks

    def account_for(self, group: Group, search: Search) -> None:
        places = [search.place_of(x) for x in group.head.calls if x.target is product]
        recipe, first = search.recipes[group.calls[-1]], search.products[places[0]]
        steps = (search.scratch.origin(x) or x for x in group.steps)
        names = (name for name in map(written_name, steps) if name not in CASTS)
        operators = tuple(name for name, _ in itertools.groupby(names))
        remark = "a gated pair" * group.head.paired
        for place in places:
            call = search.products[place].call
            note(place, str(call), call.flops, remark, operators=operators or ("to",))
        self.jobs.append(jobs_for(recipe, search.shapes(group.head)[0], first.device))

    def take_siblings(self, siblings: sharing.Siblings, products: dict[fx.Node, Product]) -> None:
        remark = f"{len(siblings.nodes)} products share one packing of {'AB'[siblings.side]}"
        for node in siblings.nodes:
            note(node, str(products[node].call), products[node].call.flops, remark)
        first = products[siblings.nodes[0]]
        self.jobs.append(jobs_for(siblings.recipe, first.call.shape, first.device))
        sharing.share(siblings, self.service.fused)

    def take_alone(self, node: fx.Node, found: list[Choice], remark: str) -> None:
        call, now = found[0]
        if isinstance(now, str) and all(isinstance(one.picks, str) for one in found):
            note(node, str(call), call.flops, reason=now)
            return
        mixed = any(isinstance(one.picks, str) for one in found)
        whole = joining.destination(node) if node.target in self.service.joined else None
        note(node, str(call), call.flops, remark, VARIES * mixed, JOINED * bool(whole))
        self.jobs.append(mirrors.jobs_for(node, found))
        if whole:
            joining.join(node, whole, self.service.joined[node.target])
        else:
            mirrors.redirect(node, self.service)
