"""The kinds of input on which attention kernels are judged. Each breaks a shortcut that a kernel could take."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemmsmith.ops.attention.spec import AttentionSpec

FOR_ALL = (
    "normal",
    "uniform",  # sums that drift, and a mean in K that magnifies any error in delta
    "peaked",
    "offset",
    "huge and tiny",  # FP16's range without a scale
    "scaled heads",  # one scale for a whole tensor
    "outlier channels",
    "scaled channels",  # any scaling at all, without repair
    "scaled values",
    "wide gradients",
    "non-finite",
)
FOR_MASKS = ("sink", "sloping mask", "hidden rows", "large padding")


def kinds_for(spec: AttentionSpec) -> tuple[str, ...]:
    return FOR_ALL + FOR_MASKS * bool(spec.shape.mask)


@dataclass(frozen=True)
class Sample:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    grad: Tensor
    scale: float | None = None


def sample(spec: AttentionSpec, kind: str, seed: int, device: torch.device) -> Sample:
    """Tensors lie as (batch, length, heads, size), as a model's projections leave them."""
    batch, heads, key_heads, queries, keys, size, value_size, *_ = spec.shape
    generator, group = torch.Generator(device).manual_seed(seed), spec.shape.group

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device)

    def powers(reach: int, *shape: int) -> Tensor:
        return torch.randint(-reach, reach + 1, shape, generator=generator, device=device).float().exp2()

    draw = uniform if kind == "uniform" else normal
    shapes = (
        (queries, heads, size),
        (keys, key_heads, size),
        (keys, key_heads, value_size),
        (queries, heads, value_size),
    )
    q, k, v, grad = (draw(batch, *shape).transpose(1, 2) for shape in shapes)
    key = torch.arange(keys, device=device)
    mask_shape = (batch, 1, 1, keys) if spec.mask == "padding" else (1, heads, queries, keys)
    mask = None if spec.mask == "none" else normal(*mask_shape)
    if spec.mask == "padding":
        mask = torch.where(key < keys * (1 + uniform(batch, 1, 1, 1)) / 2, 0.0, -math.inf)
    if mask is not None:  # torch's fused kernel would first copy a mask whose rows are not padded
        mask = pad(mask, (0, -keys % 16))[..., :keys]
    x = Sample(q, k, v, mask, grad)

    match kind:
        case "peaked":
            q *= 8
        case "offset":
            k += 10
            v += 5
        case "huge and tiny":
            x = Sample(q * 1e15, k * 1e-15, v * 1e20, mask, grad * 1e-20)
        case "scaled heads":
            scales = powers(40, key_heads, 1, 1)
            x = Sample(q * scales.repeat_interleave(group, 0), k / scales, v * powers(30, key_heads, 1, 1), mask, grad)
        case "outlier channels" | "scaled channels":
            first, second = (
                powers(25, n) if kind == "scaled channels" else 1e3 ** (uniform(n) < 0.1) for n in (size, value_size)
            )
            x = Sample(q * first, k / first, v * second, mask, grad)
        case "scaled values":
            q *= 4
            v *= powers(25, keys, 1)
        case "wide gradients":
            grad *= (3 * normal(*grad.shape)).exp() * 1e-9 * (uniform(queries, 1) < 0.5)
        case "non-finite":
            k[0, 0, 0, 0] = math.nan
        case "sink":
            v[..., 0, :] *= 1e-6
            x = replace(x, mask=(20.0 * (key == 0)).expand(mask_shape))
        case "sloping mask":
            x = replace(x, mask=normal(*mask_shape) - key / 4)
        case "hidden rows":
            hidden = uniform(*mask_shape) < 0.5
            hidden[-1, :, -1, : keys // 2] = True
            hidden[0, :, 0] |= batch * queries > 1 if spec.mask == "bias" else batch > 1
            x = replace(x, mask=torch.where(hidden, -math.inf, 0.0))
        case "large padding":
            v[..., keys // 2 + 1 :, :] *= 1e12
            x = replace(x, mask=(-1e9 * (key > keys // 2)).expand(mask_shape))
    return x
