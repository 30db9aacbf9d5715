"""What the operators that a folder defines in torch have in common."""

import hashlib
import itertools

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # a kernel reads these itself, and any other goes through an operator


def free_namespace(kernels: object, operator: str) -> str:
    """Named by content, so that saved graphs find their operator again; numbered, so that copies can coexist."""
    content = hashlib.sha256(repr(kernels).encode()).hexdigest()[:12]
    names = (f"gemmsmith_{content}_{copy}" for copy in itertools.count())
    return next(name for name in names if not hasattr(getattr(torch.ops, name), operator))
