"""The ModelNew of a problem file that is one product or layer."""

import ast
from dataclasses import dataclass

INTERFACE = ("matmul", "which", "launches", "linear", "Linear")  # what a module may offer beside ModelNew


@dataclass(frozen=True)
class Model:
    file: str  # as the recorded command names it, so never an absolute path
    code: str  # Python that defines ModelNew. It may use `torch`, `_Guards`, and `_run(a, b)` or `_run(a, b, bias)`
    taken_names: tuple[str, ...]  # the file's globals that an export would otherwise define too

    def __post_init__(self) -> None:
        if not self.file.isprintable():
            raise ValueError("model needs a printable file name")
        try:
            ast.parse(self.code)
        except SyntaxError as error:
            raise ValueError(f"model.code is not Python: {error.msg}") from None
