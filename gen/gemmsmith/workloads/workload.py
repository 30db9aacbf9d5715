"""workload.json: the products that a program ran, and the problems that they pose."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gemmsmith.artifact.records import decode
from gemmsmith.errors import InputError
from gemmsmith.problem import Gemm, Problem, as_used

FORMAT = 1
MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Signature:
    """A product as torch's kernel receives it."""

    operator: str  # mm, addmm or bmm
    device: str  # cuda or cpu
    dtype: str
    precision: str
    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    obstacle: str | None = None  # why no winner could take it

    def problem(self, dynamic: str | None = None) -> Problem:
        stack = (self.batch,) * (self.batch > 1)
        return Problem(
            a=as_used((*stack, self.m, self.k), self.transpose_a),
            b=as_used((*stack, self.k, self.n), self.transpose_b),
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            dtype=self.dtype,
            precision=self.precision,
            dynamic_rows=dynamic == "m",
            dynamic_inner=dynamic == "k",
            bias=self.operator == "addmm",
        )

    def __str__(self) -> str:
        gemm = Gemm(self.m, self.n, self.k, self.batch, self.transpose_a, self.transpose_b)
        kind = self.dtype if self.precision == "full" else self.precision
        return f"{gemm}{' + bias' * (self.operator == 'addmm')} in {kind}"


@dataclass(frozen=True)
class Usage:
    product: Signature
    calls: int
    time_us: float  # of all calls together

    def __post_init__(self) -> None:
        if self.calls < 1 or self.time_us < 0:
            raise ValueError("calls must be positive, and time_us not negative")


@dataclass(frozen=True)
class Workload:
    products: list[Usage]

    def write(self, path: Path) -> None:
        lines = ",\n".join(f"  {json.dumps(asdict(usage))}" for usage in self.products)
        unfinished = path.with_name(f".{path.name}.partial")
        unfinished.write_text(f'{{"format": {FORMAT}, "products": [\n{lines}\n]}}\n', encoding="utf-8")
        unfinished.replace(path)


def read_workload(path: Path) -> Workload:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
        version = decode(int, content.get("format") if isinstance(content, dict) else None, "format")
        if version <= FORMAT:
            return decode(Workload, content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a workload that `gemmsmith record` wrote: {error}") from None
    raise InputError(f"{path} has format {version}, and this gemmsmith reads up to {FORMAT}: upgrade gemmsmith")


def grouped(usages: list[Usage]) -> list[tuple[str | None, list[Usage]]]:
    """Products that one problem serves, the one with the most work first, and the size that it takes at run time.

    Those that differ only in their rows belong together. So do weight gradients, in which the rows have become k.
    """
    groups: dict[tuple[str | None, Signature], list[Usage]] = defaultdict(list)
    for usage in sorted(usages, key=lambda usage: -usage.calls * usage.product.m * usage.product.k):
        product = usage.product
        if product.batch > 1 or product.obstacle:
            groups[None, product].append(usage)
        elif product.transpose_a:
            groups["k", replace(product, k=0)].append(usage)
        else:
            groups["m", replace(product, m=0)].append(usage)
    return [(axis if len(members) > 1 else None, members) for (axis, _), members in groups.items()]
