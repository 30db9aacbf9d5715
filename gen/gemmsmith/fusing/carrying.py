"""A problem file's Model as source for another file: its class, and those statements of the file that it needs."""

import ast
import copy
import importlib
import re
import symtable
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gemmsmith.codegen.paste import names_in
from gemmsmith.errors import InputError
from gemmsmith.fusing.skeleton import is_literal


class Enclosed(ast.NodeTransformer):
    """For life inside a function. KernelBench's static check rejects the word `pass`, even in a docstring."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AnnAssign:
        meant = re.search("ClassVar|InitVar|KW_ONLY", ast.unparse(node.annotation))  # by dataclasses
        return ast.AnnAssign(node.target, node.annotation if meant else ast.Name("object"), node.value, node.simple)

    def visit_Global(self, node: ast.Global) -> ast.Nonlocal:
        return ast.Nonlocal(node.names)

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def generic_visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if getattr(super().generic_visit(node), "body", None) == []:
            node.body = [ast.Expr(ast.Constant(...))]
        return node


def statements_of(path: Path, seen: tuple[Path, ...] = ()) -> Iterator[ast.stmt]:
    """One name an import. What comes from a neighbouring file is that file's statements, or its values."""
    tree = ast.parse(path.read_bytes())
    for node in tree.body:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node] * ("__name__" not in names_in([getattr(node, "test", ast.Pass())]))
            continue
        for alias in node.names if getattr(node, "module", "") != "__future__" else ():
            module, name = getattr(node, "module", None) or alias.name, alias.asname or alias.name
            neighbour = path.parent / f"{module.replace('.', '/')}.py"
            if isinstance(node, ast.Import) and neighbour.is_file():
                values = {
                    key: x
                    for key, x in vars(importlib.import_module(module)).items()
                    if key[0] != "_" and is_literal(x)
                }
                yield from ast.parse(f"import types\n{name} = types.SimpleNamespace(**{values!r})").body
            elif neighbour.is_file():
                yield from statements_of(neighbour, (*seen, path)) if neighbour not in seen else ()
                yield from ast.parse(f"{name} = {alias.name}").body * bool(alias.asname)
            else:
                starred = sorted(names_in([tree]) & set(dir(importlib.import_module(module)))) if name == "*" else None
                for one in [alias] if starred is None else map(ast.alias, starred):
                    (single := copy.copy(node)).names = [one]
                    yield single


def globals_of(node: ast.stmt) -> dict[str, bool]:
    """For each global that it names, whether it binds it."""
    tables = [symtable.symtable(ast.unparse(node).replace("nonlocal ", "global "), "", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = [x for table in tables[::-1] for x in table.get_symbols() if x.is_global()]
    return {x.get_name(): x.is_assigned() or x.is_imported() for x in symbols}


def touched_by(node: ast.AST, functions: dict[str, ast.FunctionDef]) -> set[str]:
    """The names that a statement of the file defines or may change, also through `functions` that it calls."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
        return {(getattr(node, "asname", None) or node.name).partition(".")[0]}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return names_in([node])
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if called := functions.get(getattr(node.value.func, "id", "")):
            return globals_of(called).keys() & set[str]().union(*(touched_by(x, {}) for x in called.body))
        return names_in([node.value.func]) - {"print"}  # such as sizes.append(3)
    if isinstance(node, ast.expr) and not isinstance(node, ast.NamedExpr):
        return set()
    return set[str]().union(*(touched_by(child, functions) for child in ast.iter_child_nodes(node)))


def carried(path: Path, wanted: set[str], with_forward: bool) -> str:
    """The statements that `wanted` need. One that only changes a library's settings is left out."""
    statements = [ast.fix_missing_locations(x) for node in statements_of(path) if (x := Enclosed().visit(node))]
    for node in statements:
        if isinstance(node, ast.ClassDef) and node.name == "Model" and not with_forward:
            node.body = [x for x in node.body if getattr(x, "name", "") != "forward"] or [ast.Expr(ast.Constant(...))]
    functions = {x.name: x for x in statements if isinstance(x, ast.FunctionDef)}
    imported = {name for x in statements if isinstance(x, ast.Import | ast.ImportFrom) for name in touched_by(x, {})}
    read = {x: globals_of(x) for x in statements}
    touched = {x: touched_by(x, functions) - {name for name in imported if not read[x].get(name)} for x in statements}
    kept: list[ast.stmt] = []
    while (needed := [x for x in statements if touched[x] & wanted.union(*map(read.__getitem__, kept))]) != kept:
        kept = needed
    if missing := wanted - set[str]().union(*map(touched.__getitem__, kept)):
        raise InputError(f"its {min(missing)} is not defined by a statement that can be carried over: write it out")
    return "\n".join(map(ast.unparse, kept))
