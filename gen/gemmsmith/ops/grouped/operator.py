"""Registers the grouped product."""

from gemmsmith.ops.grouped.families import FAMILIES
from gemmsmith.ops.grouped.spec import Grouped, GroupedProblem, GroupedSpec
from gemmsmith.protocol.operator import Operator, register

register(
    Operator(
        name="grouped",
        problem=GroupedProblem,
        spec=GroupedSpec,
        call=Grouped,
        families=FAMILIES,
        harness=f"{__package__}.harness:GroupedHarness",
        writer=f"{__package__}.writer:GroupedWriter",
        sites=f"{__package__}.site:SITES",
        space=f"{__package__}.space:Space",
        builds_on=("matmul",),
    )
)
