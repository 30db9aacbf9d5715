"""Registers attention."""

import ctypes

from gemmsmith.codegen.render import ENVIRONMENT
from gemmsmith.ops.attention.call import Attention
from gemmsmith.ops.attention.families import FAMILIES
from gemmsmith.ops.attention.runtime.attention_call import AttentionCall
from gemmsmith.ops.attention.spec import AttentionProblem, AttentionSpec
from gemmsmith.protocol.operator import Operator, register

ENVIRONMENT.globals.update(CALL_BYTES=ctypes.sizeof(AttentionCall))

register(
    Operator(
        name="attention",
        problem=AttentionProblem,
        spec=AttentionSpec,
        call=Attention,
        families=FAMILIES,
        harness=f"{__package__}.harness:AttentionHarness",
        writer=f"{__package__}.writer:AttentionWriter",
        sites=f"{__package__}.serving.sites:SITES",
        space=f"{__package__}.library.space:Space",
    )
)
