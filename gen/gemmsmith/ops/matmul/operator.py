"""Registers the matrix product."""

from typing import Any

from gemmsmith.codegen.render import ENVIRONMENT
from gemmsmith.ops.matmul import expressions
from gemmsmith.ops.matmul.call import Signature
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.ops.matmul.families import FAMILIES
from gemmsmith.ops.matmul.problem import Problem, without_shorthands
from gemmsmith.ops.matmul.runtime import convention
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.protocol.operator import Operator, register

ADDED_KNOBS = {"gemv": ("swap_ab",), "wgmma": ("stage_split", "pack_meanwhile", "stream_k")}  # 0 where they are missing


def migrate_knobs(family: str, knobs: dict[str, Any]) -> dict[str, Any]:
    """In format 1, wgmma's knob `direct` was 0 for no operand, 1 for A and 2 for B."""
    if family == "wgmma" and (direct := knobs.get("direct")) in (0, 1, 2):
        renamed = {**knobs, "register_split": int(direct != 0), "swap_ab": int(direct == 2)}
        knobs = {name: renamed[name] for name in FAMILIES[family].choices() if name in renamed}
    return knobs | {name: knobs.get(name, 0) for name in ADDED_KNOBS.get(family, ())}


for spelling in ("cpp_value", "cpp_steps", "python_value", "python_step", "python_primitive"):
    ENVIRONMENT.filters[spelling] = getattr(expressions, spelling)
ENVIRONMENT.globals.update(ACTIVATIONS=ACTIVATIONS, CPP_TYPES=expressions.CPP_TYPES, convention=convention)

register(
    Operator(
        name="matmul",
        problem=Problem,
        spec=KernelSpec,
        call=Signature,
        families=FAMILIES,
        harness=f"{__package__}.checks.tuning:ProductHarness",
        writer=f"{__package__}.writer:Writer",
        space=f"{__package__}.library.space:Space",
        sites=f"{__package__}.serving.sites:SITES",
        table=f"{__package__}.tables.reading:read_products",
        migrate_knobs=migrate_knobs,
        migrate_problem=without_shorthands,
    )
)
