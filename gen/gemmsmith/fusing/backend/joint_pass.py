"""What Inductor runs on the graph that still has the forward and the backward pass in it."""

from torch import fx

from gemmsmith.fusing.backend import masks, mirrors
from gemmsmith.fusing.backend.fused import Jobs
from gemmsmith.fusing.backend.inductor_pass import InductorPass
from gemmsmith.fusing.backend.scratch import PRODUCTS
from gemmsmith.fusing.backend.service import Service
from gemmsmith.runtime.compiling import usable_cores

SPARE_CORES = 4  # for Inductor and the hook


class JointPass(InductorPass):
    setting = "joint_custom_pre_pass"

    def run(self, graph: fx.Graph, service: Service) -> None:
        """It also starts the builds of both passes. A product may yet get a chain, so it only takes an idle core."""
        masks.simplify(graph)
        calls = (x for x in graph.nodes if x.op == "call_function" and x.target in service.sites)
        needed = {x: mirrors.builds_for(now) for x in calls if (now := next(mirrors.choices(x, service), None))}
        sure, likely = (
            list(dict.fromkeys(job for x in needed if (x.target in PRODUCTS) == kind for job in needed[x]))
            for kind in (False, True)
        )
        service.build_aside([Jobs(sure + likely[: max(0, usable_cores() - SPARE_CORES - len(sure))], ())])
