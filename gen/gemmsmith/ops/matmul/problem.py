"""A product as the user names it, and the kernel specs that it poses."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.errors import InputError, check_choice
from gemmsmith.ops.matmul.epilogue import ACTIVATIONS, Epilogue
from gemmsmith.ops.matmul.graph import Chain
from gemmsmith.ops.matmul.runtime.shapes import Lowered, lower, spell
from gemmsmith.ops.matmul.spec import (
    AXES,
    ELEMENT_BYTES,
    PRECISIONS,
    STRUCTURES,
    KernelSpec,
    carried_specs,
    general_spec,
    spell_formats,
)
from gemmsmith.protocol.operator import BaseProblem, arithmetic_name, axes_in, derived
from gemmsmith.runtime.regions import MAX_SIZE

ROLES = ("forward", "grad_a", "grad_b")
MAX_RANK = 16
REAL_FORMATS = tuple(name for name in ELEMENT_BYTES if name != "complex64")
SHORTHANDS = {"dynamic_rows": "m", "dynamic_inner": "k"}  # switches that each add a size to `dynamic`


@dataclass(frozen=True)
class Problem(BaseProblem):
    """A product as the user names it. `a` and `b` are the operands' shapes as stored."""

    a: tuple[int, ...]
    b: tuple[int, ...]
    transpose_a: bool = False
    transpose_b: bool = False
    dtype: str = "float32"  # A's
    precision: str = "full"
    dynamic: str | None = None  # those of AXES that are given at run time, such as "batch,n"
    bias: bool = False
    activation: str | None = None
    chain: Chain | None = None  # in place of an activation
    result: str = "full"  # one of STRUCTURES
    dtype_b: str | None = None  # with `out_dtype`, None unless the three differ
    out_dtype: str | None = None

    op = "matmul"
    roles = ROLES

    def __post_init__(self) -> None:
        _, dtype_b, out_dtype = check_formats(self.dtype, self.dtype_b, self.out_dtype)
        mixed = not self.dtype == dtype_b == out_dtype
        object.__setattr__(self, "dtype_b", dtype_b if mixed else None)
        object.__setattr__(self, "out_dtype", out_dtype if mixed else None)
        check_choice("precision", self.precision, PRECISIONS)
        if self.activation is not None:
            check_choice("activation", self.activation, ACTIVATIONS)
        if self.precision == "tf32" and "float32" not in (self.dtype, dtype_b):
            raise InputError(f"precision tf32 is for float32 operands, not {self.dtype}")
        if not self.plain and (self.activation or self.chain or self.result != "full"):
            extra = "an activation" if self.activation else "a chain" if self.chain else f"--result {self.result}"
            raise InputError(f"there are no kernels for {self.arithmetic} with {extra}")
        for name, shape, transposed in (("A", self.a, self.transpose_a), ("B", self.b, self.transpose_b)):
            if not 1 <= len(shape) <= MAX_RANK:
                raise InputError(f"{name} has {len(shape)} dimensions: it needs 1 to {MAX_RANK}")
            if min(shape) < 1:
                raise InputError(f"sizes must be positive, but {name} is {spell(shape)}")
            if transposed and len(shape) == 1:
                raise InputError(f"{name} is a vector, which cannot be transposed")
        try:
            stack, m, n, k, _ = self.lowered
        except ValueError as error:
            raise InputError(str(error)) from None
        if (size := max(math.prod(stack), m, n, k)) > MAX_SIZE:
            raise InputError(f"{self} is too large: a size of {size} is past the limit of {MAX_SIZE}")
        if self.chain and (self.activation or (self.chain.paired and n % 2)):
            raise InputError("a chain takes the place of an activation, and one of pairs needs an even n")
        for axis in (ranges := axes_in(self.dynamic)):
            check_choice("dynamic size", axis, AXES)
        object.__setattr__(self, "dynamic", ",".join(axis for axis in AXES if axis in ranges) or None)
        if "batch" in ranges and not stack and math.prod(self.a[:-2]) > 1:
            raise InputError("B is one matrix, so A's leading sizes count as rows: make m dynamic, and not batch")
        check_choice("result", self.result, STRUCTURES)
        if self.result != "full" and (obstacle := self._obstacle_to_structure()):
            raise InputError(f"--result {self.result} {obstacle}")

    def _obstacle_to_structure(self) -> str | None:
        a, b = as_used(self.a, self.transpose_a), as_used(self.b, self.transpose_b)
        if self.epilogue:
            return "does not go with a bias or an activation"
        if obstacle := obstacle_to_halving(a, b):
            return obstacle
        if self.result == "symmetric" and as_used(a, True) != b:
            return f"needs a B of the shape of A's transpose, but the product is {spell(a)} @ {spell(b)}"
        if self.result == "symmetric" and not stays_square(self.dynamic):
            return "does not go with dynamic rows or columns"
        return None

    @property
    def formats(self) -> tuple[str, str, str]:
        """Of A, B and the result."""
        return self.dtype, self.dtype_b or self.dtype, self.out_dtype or self.dtype

    @property
    def mixed(self) -> bool:
        return self.dtype_b is not None

    @property
    def plain(self) -> bool:
        """Whether it is in one real format."""
        return not self.mixed and self.dtype != "complex64"

    @property
    def arithmetic(self) -> str:
        return spell_formats(*self.formats)

    @property
    def lowered(self) -> Lowered:
        return lower(as_used(self.a, self.transpose_a), as_used(self.b, self.transpose_b))

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.bias, self.activation, self.chain)

    @property
    def fused(self) -> bool:
        return bool(self.epilogue)

    @property
    def triangle(self) -> str | None:
        """torch's name for what is kept of the product."""
        return {"upper": "triu", "lower": "tril"}.get(self.result)

    @property
    def has_layer(self) -> bool:
        """Whether it is more than a product, and so its module has a `layer` beside `matmul`."""
        return self.fused or self.triangle is not None

    @derived
    def function(self) -> str:
        return "layer" if self.chain or self.triangle else "linear" if self.fused else "matmul"

    @derived
    def untuned(self) -> tuple[str, ...]:
        return ("general", "backward") if self.chain else ("general",)

    @derived
    def remarks(self) -> str:
        full = " at full precision" * ("float32" in self.formats[:2])
        ranges = f", with {' and '.join(axes_in(self.dynamic))} given at run time" * bool(self.dynamic)
        return (" at TF32's precision" if self.precision == "tf32" else full) + ranges

    def untuned_spec(self, name: str) -> KernelSpec:
        forward, prefix = self.spec("forward"), name.removeprefix("any_shape/").partition("_")[0]
        return {"general": general_spec(forward), "backward": forward, **carried_specs(forward)}[prefix]

    @property
    def swapped_roles(self) -> tuple[str, ...]:
        """Gradients that are computed transposed, so that they come out in their operand's stored layout."""
        forward = self._as_laid_out().shape
        return ("grad_a",) * forward.transpose_a + ("grad_b",) * forward.transpose_b

    def spec(self, role: str) -> KernelSpec:
        spec = self._as_laid_out() if role == "forward" else self._as_laid_out().gradient(role[-1])
        if role in self.swapped_roles:
            spec = spec.swapped()
        if not spec.scaled:  # a gradient of a mixed product may have no float32 operand
            spec = replace(spec, precision="full")
        # A single line is the same memory in both layouts. Kernels like it along k.
        shape = spec.shape
        along_k = shape._replace(
            transpose_a=shape.transpose_a and spec.m.hi > 1, transpose_b=shape.transpose_b or spec.n.hi == 1
        )
        return spec.at(along_k)

    def _as_laid_out(self) -> KernelSpec:
        """The operands after broadcasting or folding, which copies those that no view can describe."""
        stack, m, n, k, _ = self.lowered
        batch, a_count, b_count = math.prod(stack), math.prod(self.a[:-2]), math.prod(self.b[:-2])
        transpose_b = not self.transpose_a if self.result == "symmetric" else self.transpose_b  # A's own memory
        bare = KernelSpec.of(
            *(m, n, k, batch),
            transpose_a=self.transpose_a and a_count in (1, batch),
            transpose_b=transpose_b and b_count in (1, batch),
            shared_a=a_count == 1 < batch,
            dtype=self.dtype,
            precision=self.precision,
            dynamic=self.dynamic,
            structure=self.result,
            dtype_b=self.dtype_b,
            out_dtype=self.out_dtype,
        )
        return replace(bare, epilogue=self.epilogue)

    def kind_flags(self) -> list[str]:
        """The flags that hold for any sizes and layouts."""
        a, b, result = self.formats
        shorthand = [f"--{name.replace('_', '-')}" for name, axis in SHORTHANDS.items() if axis == self.dynamic]
        return [
            *(["--dtype", a] * (a != "float32") if a == b else ["--dtype-a", a, "--dtype-b", b]),
            *["--out-dtype", result] * (result != check_formats(a, b)[2]),
            *["--precision", self.precision] * (self.precision != "full"),
            *(shorthand or (["--dynamic", self.dynamic] if self.dynamic else [])),
            *["--bias"] * self.bias,
            *(["--activation", self.activation] if self.activation else []),
            *["--result", self.result] * (self.result != "full"),
        ]

    def arguments(self) -> list[str]:
        layouts = ["--transpose-a"] * self.transpose_a + ["--transpose-b"] * self.transpose_b
        return [spell(self.a), spell(self.b), *layouts, *self.kind_flags()]

    def arguments_beside_file(self) -> list[str]:
        return replace(self, bias=False, activation=None).kind_flags()

    def default_name(self, arch: str) -> str:
        operands = [spell(self.a) + "t" * self.transpose_a, spell(self.b) + "t" * self.transpose_b]
        kind = arithmetic_name(self.arithmetic, self.precision).replace(" ", "_")
        extras = [self.dynamic and "_".join(["any", *axes_in(self.dynamic)]), "bias" * self.bias, self.activation]
        extras += ["chain" * bool(self.chain), self.result * (self.result != "full")]
        return "_".join(filter(None, ["mm", *operands, kind, *extras, arch])).replace("-", "_")

    def __str__(self) -> str:
        sides = ((self.a, self.transpose_a), (self.b, self.transpose_b))
        text = " @ ".join(f"({spell(shape)}).T" if transposed else spell(shape) for shape, transposed in sides)
        text += " + bias" * self.bias
        if self.result != "full":
            return f"{self.triangle}({text})" if self.triangle else f"{text}, symmetric"
        return f"{self.activation}({text})" if self.activation else f"{text}, then {self.chain}" if self.chain else text


def without_shorthands(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Problem's keywords, from those of a user or of an older manifest."""
    named = [keywords.get("dynamic"), *(axis for name, axis in SHORTHANDS.items() if keywords.get(name))]
    others = {name: value for name, value in keywords.items() if name not in SHORTHANDS}
    return others | {"dynamic": ",".join(str(axes) for axes in named if axes) or None}


def stays_square(dynamic: str | None) -> bool:
    return {"m", "n"}.isdisjoint(axes_in(dynamic))


def obstacle_to_halving(a: Sequence[int], b: Sequence[int]) -> str | None:
    """Why a kernel cannot multiply only a triangle of the product of these shapes, as used."""
    if min(len(a), len(b)) < 2:
        return "needs matrices, not a vector"
    folded = lower(a, b).m != a[-2]
    return "does not go with a stack times one matrix: give B the same leading sizes" if folded else None


def check_formats(a: str, b: str | None = None, result: str | None = None) -> tuple[str, str, str]:
    """All three, if there are kernels for them. B is like A by default, and the result like the wider operand."""
    b = a if b is None else b
    formats = a, b, (a if a == b else "float32") if result is None else result
    for one in formats:
        if one in ("complex128", "complex32"):
            raise InputError(f"there are no kernels for {one}: the complex dtype that has them is complex64")
        check_choice("dtype", one, ELEMENT_BYTES)
    if "complex64" in formats and len(set(formats)) > 1:
        raise InputError(f"there are no kernels for {spell_formats(*formats)}: complex64 goes only with itself")
    if {"float16", "bfloat16"} <= set(formats):
        why = "it" if "float32" not in (a, b) and a != b else "a gradient"
        raise InputError(f"there are no kernels for {spell_formats(*formats)}: {why} multiplies float16 by bfloat16")
    return formats


def check_cast(dtype: str) -> None:
    """For a dtype that stands in for those of a whole function or model."""
    if check_formats(dtype)[0] == "complex64":
        raise InputError("a whole function cannot be cast to complex64: for a complex product, give its two shapes")


def as_used(stored: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    return (*stored[:-2], stored[-1], stored[-2]) if transposed else stored


def parse_shape(text: str) -> tuple[int, ...]:
    """Reads 512x384, 512X384, 512×384, 512,384 or (512, 384)."""
    if "," in text and re.search("[xX×]", text):
        raise InputError(f"{text[:80]!r} mixes commas with x: write sizes without thousands separators")
    if len(re.findall(r"[(\[]", text)) != len(re.findall(r"[)\]]", text)):
        raise InputError(f"{text[:80]!r} is not a shape: its brackets do not match")
    sizes = re.split("[xX×,]", text.strip("()[] ").removesuffix(","))
    if not all(re.fullmatch(r"\s*-?[0-9]{1,30}\s*", size) for size in sizes):
        raise InputError(f"{text[:80]!r} is not a shape: write whole numbers, such as 512x384")
    return tuple(map(int, sizes))
