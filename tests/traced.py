"""Runs a Program with torch in place of its kernels, and compares it with what it was traced from."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.fusing.nodes import layout
from gemmsmith.ops.matmul.evaluation import activated
from gemmsmith.ops.matmul.runtime.gated import interleaved
from gemmsmith.runtime.guards import Guards


class OnTorch:
    """A part's module. With `strict`, a call must pose the very problem that the part declares."""

    def __init__(self, part, strict):
        self.problem, self.strict, self.calls = part.problem, strict, 0

    def matmul(self, a, b):
        if self.strict:
            problem, self.calls = self.problem, self.calls + 1
            assert (layout(a), layout(b)) == ((problem.a, problem.transpose_a), (problem.b, problem.transpose_b))
        return a @ b

    def layer(self, a, b, bias=None, *operands):
        assert bias is None or bias.shape == b.shape[-1:]
        sums = self.matmul(a, b)
        if self.problem.triangle:
            return getattr(torch, self.problem.triangle)(sums)
        return activated(self.problem.epilogue, sums if bias is None else sums + bias, operands)

    def attention(self, *args, **kwargs):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    def gated(self, a, even, odd, *others):
        return self.layer(a, interleaved(even, odd), *others)


def loaded(program, strict=False):
    names = {"torch": torch, "_Guards": Guards} | {part.name: OnTorch(part, strict) for part in program.parts}
    names["_public"] = names
    exec(program.code, names)
    return names


def reference_of(program):
    exec(program.reference, names := {"torch": torch})
    return names


def outcome(function, inputs, parameters=()):
    """The results, the inputs afterwards, all gradients, and the next random number."""
    torch.manual_seed(3)
    roots = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), inputs)
    given = tree_map_only(torch.Tensor, torch.clone, roots)
    results = function(*given)
    drawn = torch.rand(1)
    wanted = [x for x in (*tree_leaves(roots), *parameters) if getattr(x, "requires_grad", False)]
    terms = [(y * torch.rand(y.shape)).sum() for y in tree_leaves(results) if getattr(y, "requires_grad", False)]
    gradients = torch.autograd.grad(sum(terms), wanted, allow_unused=True, materialize_grads=True) if terms else ()
    return results, [x for x in tree_leaves(given) if torch.is_tensor(x)], gradients, drawn


def assert_same(ours, theirs, inputs, **tolerances):
    """Two functions, or two modules with their state."""
    found = []
    for one in (ours, theirs):
        weights = dict(one.named_parameters()) if isinstance(one, torch.nn.Module) else {}
        result = outcome(one, inputs, [weights[key] for key in sorted(weights)])
        found.append((result, dict(one.state_dict()) if isinstance(one, torch.nn.Module) else None))
    torch.testing.assert_close(*found, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)


def seeded(*kinds, settings):
    """One of each, which have the same weights and leave the same state of the generator."""
    models, states = [], []
    for kind in kinds:
        torch.manual_seed(7)
        models.append(kind(*settings))
        weights = models[-1].state_dict(keep_vars=True)
        states.append((torch.get_rng_state(), dict(weights), {key: x.requires_grad for key, x in weights.items()}))
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)
    return models


def assert_like_file(program, path, settings=None, inputs=None):
    """ModelNew and the reference's Model against the file's, as built, in eval mode and in training mode."""
    exec(path.read_text(), file := {})
    inputs = inputs or file["get_inputs"]()
    for kind in (loaded(program)["ModelNew"], reference_of(program)["Model"]):
        models = seeded(kind, file["Model"], settings=file["get_init_inputs"]() if settings is None else settings)
        for mode in (None, False, True):
            assert_same(*(model if mode is None else model.train(mode) for model in models), inputs)
