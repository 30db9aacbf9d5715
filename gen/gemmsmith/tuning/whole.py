"""A fused folder's ModelNew and its reference's Model, side by side on the device and with the same weights."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gemmsmith.artifact.fusion import REFERENCE, read_fusion
from gemmsmith.artifact.loading import import_file, import_folder
from gemmsmith.artifact.manifest import read_source, source_hash
from gemmsmith.artifact.measurement import Speed
from gemmsmith.artifact.program import arguments_for
from gemmsmith.tuning.bench import Bench
from gemmsmith.tuning.rejection import Rejection, cause_of
from gemmsmith.tuning.speed import speed_of
from gemmsmith.tuning.tasks import import_for_timing


class Rivals:
    def __init__(self, bench: Bench, folder: Path) -> None:
        fusion, text = read_fusion(folder), read_source(folder / REFERENCE)
        self.folder = folder
        self.tf32 = any(part.problem.precision == "tf32" for part in fusion.program.parts)
        self.backward = all(len(part.kernels) > 1 for part in fusion.manifests(folder).values())
        self.where, self.seed = bench.cleared("tf32" if self.tf32 else "full"), fusion.seed
        self.module, self.file = import_folder(folder), import_file(folder / REFERENCE, text, source_hash(text))
        self.reference, self.ours = self.built(self.file.Model), self.built(self.module.ModelNew)
        self.ours.load_state_dict(self.reference.state_dict(), assign=True)
        buffers = dict(self.reference.named_buffers())
        for name, buffer in self.ours.named_buffers():  # a state dict leaves some out, and the reference may have cast
            buffer.data = buffers.get(name, buffer)

    def built(self, model: Callable[..., torch.nn.Module]) -> torch.nn.Module:
        torch.manual_seed(self.seed)
        with self.where:
            args, kwargs = arguments_for(self.file.Model, self.file.get_init_inputs())
            return model(*args, **kwargs).to(self.where)

    def inputs(self, draw: int = 0) -> Any:
        """The arguments, and the keywords."""
        torch.manual_seed(self.seed + 1 + draw)
        with self.where:
            given = arguments_for(self.reference.forward, self.file.get_inputs())
            return tree_map_only(Tensor, lambda x: x.to(self.where), given)

    def on_inputs(self, function: Callable[..., object]) -> Callable[[], object]:
        args, kwargs = self.inputs()
        return partial(function, *args, **kwargs)

    def untuned_calls(self) -> int:
        self.module.launches.clear()
        self.on_inputs(self.ours)()
        return int(self.module.launches["general"])

    def compiled(self) -> Callable[..., object]:
        from torch._inductor import config  # slow to import

        torch.compiler.reset()
        graphs = torch._dynamo.utils.counters["stats"]
        before, compiled = graphs["unique_graphs"], torch.compile(self.reference)
        with config.patch(compile_threads=1):  # a pool of compilers would still be starting during the timings
            self.on_inputs(compiled)()
        if graphs["unique_graphs"] == before:  # its time would be eager torch's under another name
            raise Rejection("compile", "it compiled nothing, as when TORCHDYNAMO_DISABLE is set")
        return compiled

    def beside(self, rival: Callable[..., object]) -> Speed:
        """Forward calls, with no gradients, in the mode in which a Model is built."""
        import_for_timing(self.folder)
        return speed_of(self.on_inputs(self.ours), self.on_inputs(rival), self.where)


@contextlib.contextmanager
def opened(bench: Bench, folder: Path) -> Iterator[Rivals]:
    """The folder's code is a user's function, and may raise anything."""
    try:
        yield Rivals(bench, folder)
    except (Rejection, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        detail = " ".join(str(error).strip().splitlines()[:2])
        raise Rejection(cause_of(error), f"{type(error).__name__}: {detail}") from None
