"""The steps of a graph, in C++ and in Python."""

import re

from gemmsmith.ops.matmul.epilogue import ACTIVATIONS
from gemmsmith.ops.matmul.graph import NUMBER, Graph, Step
from gemmsmith.ops.matmul.pointwise import APPROXIMATIONS, CASTS, OPERATORS

CPP_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "Brain", "bool": "bool"}


def cpp_value(text: str) -> str:
    if not re.fullmatch(NUMBER, text):
        return text
    size = repr(abs(float(text)))
    literal = {"inf": "INFINITY", "nan": "NAN"}.get(size, f"{size}f")
    return f"(-{literal})" if text.startswith("-") else literal


def cpp_steps(graph: Graph, approximate: bool) -> list[tuple[str, str]]:
    """Each name, and its expression. A GELU comes decomposed, and its 1 + erf is made one step again."""
    table = {name.replace("-", "_"): activation.cpp for name, activation in ACTIVATIONS.items()} | OPERATORS
    table |= {"one_plus_erf": "one_plus_erf({0})"} | (APPROXIMATIONS if approximate else {})
    erfs = {step.name: step.arguments for step in graph.steps if step.operator == "erf"}

    def merged(step: Step) -> Step:
        others = [x for x in step.arguments if cpp_value(x) != "1.0f"]
        is_one = step.operator == "add" and len(others) == 1 and others[0] in erfs
        return Step(step.name, "one_plus_erf", erfs[others[0]]) if is_one else step

    steps = tuple(map(merged, graph.steps))
    needed = Graph(steps, graph.outputs).needs(*graph.outputs)
    return [(x.name, table[x.operator].format(*map(cpp_value, x.arguments))) for x in steps if x.name in needed]


def python_literal(text: str) -> str:
    return re.sub(r"\b(inf|nan)$", r"torch.\1", text)


def python_step(step: Step) -> str:
    """Of a graph as it was written."""
    arguments = map(python_literal, step.arguments)
    return f"torch.ops.aten.{step.operator.removesuffix('.default')}({', '.join(arguments)})"


def python_value(text: str) -> str:
    """Of a graph in OPERATORS, which take tensors alone."""
    return f"grad.new_full((), {python_literal(text)})" if re.fullmatch(NUMBER, text) else text


def python_primitive(step: Step) -> str:
    first, *others = map(python_value, step.arguments)
    if step.operator not in CASTS:
        return f"torch.ops.aten.{step.operator}({', '.join([first, *others])})"
    dtype = step.operator.removeprefix("to_")
    return f"{first}.to(torch.{dtype})" + ".float()" * dtype.endswith("16")
