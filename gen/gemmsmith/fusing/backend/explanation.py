"""gemmsmith.explain: what the backend has taken, and why it has left the rest.

The lines are kept among Inductor's counters. Its caches store those with a graph, so a second start has them too.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx
from torch._dynamo.utils import counters

PREFIX, REMARK = "gemmsmith ", "gemmsmith_remark"


class Outcome(NamedTuple):
    """Of the places in the compiled graphs that are alike."""

    graph: str  # "forward" or "backward"
    layer: str  # the module's name, with * for each number
    call: str
    flops: int  # of one place, at the sizes that it was compiled with
    operators: tuple[str, ...] = ()  # that the kernel applies after the product
    reason: str | None = None  # why it was left to Inductor
    remark: str = ""
    places: int = 1


def layer_of(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    names = re.findall(r"\w+", str([*stack.values()][-1][0]))[2:]  # such as L['self'].layers[0].mlp
    return ".".join("*" if name.isdigit() else name for name in names if name != "_modules").lstrip("*.")


def remark_on(node: fx.Node, *remarks: str) -> None:
    """For its note, which may be made in a later graph."""
    node.meta[REMARK] = "; ".join(filter(None, (node.meta.get(REMARK), *remarks)))


def note(node: fx.Node, call: str, flops: int, *remarks: str, **details: Any) -> None:
    remark_on(node, *remarks)
    details["remark"] = node.meta[REMARK]
    is_backward = any(x.name.startswith("tangents") for x in node.graph.find_nodes(op="placeholder"))
    outcome = Outcome("backward" if is_backward else "forward", layer_of(node), call, flops, **details)
    counters["inductor"][PREFIX + json.dumps(outcome[:-1])] += 1


def noted() -> Counter[str]:
    return Counter({key: count for key, count in counters["inductor"].items() if key.startswith(PREFIX)})


def forget() -> None:
    for key in noted():
        del counters["inductor"][key]


@dataclass(frozen=True)
class Explanation:
    """Both lists have the most FLOPs first."""

    taken: list[Outcome]
    left: list[Outcome]

    @property
    def flops_share(self) -> float:
        ours, theirs = (sum(one.flops * one.places for one in part) for part in (self.taken, self.left))
        return ours / (ours + theirs or 1)

    def as_json(self) -> dict[str, Any]:
        taken, left = ([one._asdict() for one in part] for part in (self.taken, self.left))
        return {"taken": taken, "left": left, "flops_share": self.flops_share}

    def __str__(self) -> str:
        if not self.taken + self.left:
            return 'No product or attention has been compiled with backend="gemmsmith". A model is, at its first call.'
        taken, left = (sum(one.places for one in part) for part in (self.taken, self.left))
        lines = [f"{taken} calls went to our kernels, with {self.flops_share:.1%} of the FLOPs. {left} were left."]
        for title, part in (("Taken:", self.taken), ("Left to Inductor:", self.left)):
            lines += [title, *map(line_for, part)] * bool(part)
        return "\n".join(lines)


def line_for(one: Outcome) -> str:
    text = f"{one.places:6} {one.graph:8} " + f"{one.layer}: " * bool(one.layer) + one.call
    text += f", then {', '.join(one.operators)}" * bool(one.operators)
    return text + f" ({one.remark})" * bool(one.remark) + f": {one.reason}" * bool(one.reason)


def explain() -> Explanation:
    """Of all that torch.compile has compiled with backend="gemmsmith", since the last torch.compiler.reset()."""
    stored = (Outcome._make([*json.loads(key.removeprefix(PREFIX)), count]) for key, count in noted().items())
    found = sorted((x._replace(operators=tuple(x.operators)) for x in stored), key=lambda x: -x.flops * x.places)
    return Explanation([one for one in found if not one.reason], [one for one in found if one.reason])
