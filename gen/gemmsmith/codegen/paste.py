"""Joins files of gemmsmith.runtime into one, for a generated module that must stand alone."""

import ast
import textwrap
from pathlib import Path
from typing import NamedTuple

RUNTIME = Path(__file__).parents[1] / "runtime"


class Pasted(NamedTuple):
    imports: str
    code: str


def paste(*parts: str) -> Pasted:
    """The parts' code in the order given, each under its docstring as a heading, and their merged imports."""
    modules: set[str] = set()
    names: dict[str, set[str]] = {}
    sections = []
    for part in parts:
        text = (RUNTIME / f"{part}.py").read_text(encoding="utf-8")
        tree = ast.parse(text)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif node.module and not node.module.startswith("gemmsmith"):
                names.setdefault(node.module, set()).update(alias.name for alias in node.names)
        heading = textwrap.indent(f"---- {ast.get_docstring(tree)}", "# ", lambda line: True).replace("# \n", "#\n")
        code = "\n".join(text.splitlines()[imports[-1].end_lineno :]).strip()
        sections.append(f"{heading}\n\n{code}")

    lines = [f"import {module}" for module in sorted(modules)]
    lines += [f"from {module} import {', '.join(sorted(names[module]))}" for module in sorted(names)]
    torch = [line for line in lines if line.split()[1].partition(".")[0] == "torch"]
    return Pasted("\n".join([*(line for line in lines if line not in torch), "", *torch]), "\n\n\n".join(sections))
