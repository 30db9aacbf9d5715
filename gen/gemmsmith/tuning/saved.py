"""Builds a folder's kernels from its own files, and checks those that were not tuned."""

from collections.abc import Iterator
from pathlib import Path

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.codegen.render import general_spec
from gemmsmith.errors import GemmsmithError
from gemmsmith.ops.matmul.library.other_sizes import carried_specs
from gemmsmith.ops.matmul.runtime.selector import Kernel
from gemmsmith.runtime.cache import store_library
from gemmsmith.runtime.code import code_of, reader
from gemmsmith.tuning import kernel_tuner, tasks
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

Layout = tuple[bool, bool]  # transpose_a and transpose_b
Libraries = dict[str, dict[Layout, Path]]  # by the source's path in the folder, without its suffix

LAYOUTS = ((False, False), (False, True), (True, False), (True, True))


def layouts_of(name: str, manifest: Manifest) -> tuple[Layout, ...]:
    """Each layout is a build. Those of the kernels in any_shape/ are many and slow, so they get the forward's only."""
    if name == "general":
        return LAYOUTS
    shape = manifest.problem.spec(name if name in manifest.kernels else "forward").shape
    return ((shape.transpose_a, shape.transpose_b),)


def build_saved(folder: Path, manifest: Manifest, scratch: Path, jobs: int) -> Libraries:
    """Leaves the libraries in the cache, so that the module runs the very binaries that are checked."""
    arch, suffix, compiler = manifest.device.arch, manifest.device.suffix, require_compiler(manifest.device.arch)
    names = [path.removesuffix(suffix) for path in manifest.sources if path.endswith(suffix)]
    sources = {
        (name, layout): Kernel(code_of(name + suffix, reader(folder))).laid_out(*layout).source
        for name in names
        for layout in layouts_of(name, manifest)
    }
    libraries: Libraries = {name: {} for name in names}
    builds = build_all(list(sources.values()), arch, scratch, jobs)
    for ((name, layout), source), build in zip(sources.items(), builds, strict=True):
        if build.library is None:
            raise GemmsmithError(f"{compiler.version} cannot build {name}{suffix}: {build.error}")
        libraries[name][layout] = store_library(source, arch, compiler, build.library.read_bytes())
    return libraries


def untuned_faults(worker: Worker, manifest: Manifest, libraries: Libraries) -> Iterator[tuple[str, Rejection]]:
    """What is wrong with the kernels that serve all other shapes, by name."""
    forward = manifest.problem.spec("forward")
    carried = carried_specs(forward)
    limit_s = kernel_tuner.CONTRACT_PATIENCE * kernel_tuner.hang_limit_s(0)
    for name in sorted(libraries.keys() - manifest.kernels.keys()):
        task, spec = (
            (tasks.check_general, general_spec(forward))
            if name == "general"
            else (tasks.check_derivative, forward)
            if name == "backward"
            else (tasks.check_any_shape, carried[Path(name).name.partition("_")[0]])
        )
        try:
            worker.call(task, spec, libraries[name], manifest.seed, limit_s=limit_s)
        except Rejection as rejection:
            yield name, rejection
