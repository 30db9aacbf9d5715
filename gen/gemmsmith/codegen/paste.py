"""Files of gemmsmith.runtime for a generated module: copied into a folder, or pasted into one file for an export."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

RUNTIME = Path(__file__).parents[1] / "runtime"
NATIVE = Path(__file__).parents[1] / "templates" / "native"


class Pasted(NamedTuple):
    imports: str
    code: str


def part_path(name: str) -> Path:
    """A file of gemmsmith.runtime, or of an operator's runtime. No two of them have the same name."""
    paths = [RUNTIME / f"{name}.py", *RUNTIME.parent.glob(f"ops/*/runtime/{name}.py")]
    (path,) = filter(Path.exists, paths)
    return path


def part_text(name: str) -> str:
    return part_path(name).read_text(encoding="utf-8")


def with_imports(parts: Iterable[str], without: Collection[str]) -> list[str]:
    """The parts and those that they import, directly or not. Each comes once, after all that it imports."""
    found: list[str] = []
    for part in (part for part in parts if part not in without):
        imported = re.findall(r"^from gemmsmith[\w.]*\.runtime\.(\w+) import", part_text(part), re.MULTILINE)
        found += [] if part in found else [*with_imports(imported, [*without, *found]), part]
    return found


def copied(importer: str) -> dict[str, str]:
    """By file name, the parts that `importer` needs, directly or not. Their imports of each other become relative."""
    copies: dict[str, str] = {}
    texts = [importer]
    for text in texts:
        for name in re.findall(r"^from \.(\w+) import", text, re.MULTILINE):
            if f"{name}.py" not in copies:
                copies[f"{name}.py"] = re.sub(r"\nfrom [\w.]+\.runtime\.", "\nfrom .", part_text(name))
                texts.append(copies[f"{name}.py"])
    return copies


def native_files() -> dict[str, str]:
    """By file name, the C++ that lies beside the copies."""
    return {path.name: path.read_text(encoding="utf-8") for path in NATIVE.iterdir() if path.suffix in (".cc", ".h")}


def paste(*parts: str, excerpted: tuple[str, ...] = ()) -> Pasted:
    """The parts' code in the order given, each under its docstring as a heading, and their merged imports.

    Of the `excerpted` parts, only the definitions that the others need are taken.
    """
    texts = {part: part_text(part) for part in parts}
    trees = {part: ast.parse(text) for part, text in texts.items()}
    imports = [node for tree in trees.values() for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    used = names_in(tree for part, tree in trees.items() if part not in excerpted)

    sections = []
    for part, tree in trees.items():
        lines = texts[part].splitlines()
        if part in excerpted:
            kept = needed_from(tree, used)
            used |= names_in(kept)
            code = "\n\n\n".join("\n".join(lines[first_line(node) - 1 : node.end_lineno]) for node in kept)
        else:
            code = "\n".join(lines[[node for node in tree.body if node in imports][-1].end_lineno :]).strip()
        heading = textwrap.indent(f"---- {ast.get_docstring(tree)}", "# ", lambda line: True).replace("# \n", "#\n")
        sections.append(f"{heading}\n\n{code}")
    return Pasted(merged(imports, used), "\n\n\n".join(sections))


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def first_line(node: ast.stmt) -> int:
    return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))


def needed_from(tree: ast.Module, used: set[str]) -> list[ast.stmt]:
    """The statements that define a name in `used`, and those that they need in turn."""

    def defines(node: ast.stmt) -> set[str]:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return {node.name}
        return names_in(
            node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
        )

    kept = [node for node in tree.body if defines(node) & used]
    return kept if names_in(kept) <= used else needed_from(tree, used | names_in(kept))


def merged(imports: list[ast.Import | ast.ImportFrom], used: set[str]) -> str:
    """The standard library, then torch."""
    modules: set[str] = set()
    names: dict[str, set[str]] = {}
    for node in imports:
        wanted = {alias.name for alias in node.names if alias.name.partition(".")[0] in used}
        if isinstance(node, ast.Import):
            modules |= wanted
        elif wanted and node.module and not node.module.startswith("gemmsmith"):
            names.setdefault(node.module, set()).update(wanted)
    lines = [f"import {module}" for module in sorted(modules)]
    lines += [f"from {module} import {', '.join(sorted(names[module]))}" for module in sorted(names)]
    torch = [line for line in lines if line.split()[1].partition(".")[0] == "torch"]
    return "\n".join([*(line for line in lines if line not in torch), "", *torch])
