"""The options of `tune` that name another operator than the product, on the command line and in Python alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.errors import InputError
from gemmsmith.ops.attention.spec import attention_asked
from gemmsmith.ops.grouped.spec import grouped_problem
from gemmsmith.protocol.operator import BaseProblem


def problem_asked(
    shapes: Callable[[], Sequence[tuple[int, ...]]], flags: Mapping[str, Any], options: Mapping[str, Any]
) -> BaseProblem | None:
    """None if they describe a product. `flags` are those of a product that were given, and `options` are all."""
    given = [name for name, value in flags.items() if (name, value) != ("dtype", "float32")]
    if options["groups"] is not None and not options["grouped"]:
        raise InputError("--groups needs --grouped")
    others = given + ["grouped"] * options["grouped"]
    heads = attention_asked(options["attention"], shapes, others, *(options[x] for x in ("causal", "mask", "dropout")))
    return grouped_problem(shapes(), given, options["groups"]) if options["grouped"] else heads
