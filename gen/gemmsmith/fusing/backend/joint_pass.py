"""What Inductor runs on the graph that still has the forward and the backward pass in it."""

from torch import fx

from gemmsmith.fusing.backend import masks, mirrors
from gemmsmith.fusing.backend.inductor_pass import InductorPass
from gemmsmith.fusing.backend.scratch import PRODUCTS
from gemmsmith.fusing.backend.service import Service


class JointPass(InductorPass):
    setting = "joint_custom_pre_pass"

    def run(self, graph: fx.Graph, service: Service) -> None:
        """Attention's kernels take longest to build, and no chain will change them. So their builds start now."""
        masks.simplify(graph)
        calls = (x for x in graph.nodes if x.op == "call_function" and x.target in service.sites)
        choices = ((x, list(mirrors.choices(x, service))) for x in calls if x.target not in PRODUCTS)
        service.build_aside([mirrors.jobs_for(node, found) for node, found in choices if found])
