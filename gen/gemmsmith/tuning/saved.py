"""Builds a folder's kernels from its own files, and checks those that were not tuned."""

from collections.abc import Hashable, Iterator
from pathlib import Path

from gemmsmith.artifact.manifest import Manifest
from gemmsmith.codegen.build import build_all, require_compiler
from gemmsmith.errors import GemmsmithError
from gemmsmith.protocol.operator import Shape
from gemmsmith.runtime.cache import store_library
from gemmsmith.runtime.code import code_of, reader
from gemmsmith.tuning import kernel_tuner, tasks
from gemmsmith.tuning.rejection import Rejection
from gemmsmith.tuning.worker import Worker

Libraries = dict[str, dict[Hashable, Path]]  # by the source's path in the folder without its suffix, and variant


def typical_shape(name: str, manifest: Manifest) -> Shape:
    """Kernels for other sizes are many and slow to build, so only the variant of the forward pass is checked."""
    return manifest.problem.spec(name if name in manifest.kernels else "forward").shape


def build_saved(folder: Path, manifest: Manifest, scratch: Path, jobs: int) -> Libraries:
    """Leaves the libraries in the cache, so that the module runs the very binaries that are checked."""
    arch, suffix, compiler = manifest.device.arch, manifest.device.suffix, require_compiler(manifest.device.arch)
    names = [path.removesuffix(suffix) for path in manifest.sources if path.endswith(suffix)]
    sources = {
        (name, variant): spec.build(code_of(name + suffix, reader(folder)), variant)
        for name in names
        for spec in [manifest.spec_of(name)]
        for variant in (spec.variants if name == "general" else [spec.variant(typical_shape(name, manifest))])
    }
    libraries: Libraries = {name: {} for name in names}
    builds = build_all(list(sources.values()), arch, scratch, jobs)
    for ((name, variant), source), build in zip(sources.items(), builds, strict=True):
        if build.library is None:
            raise GemmsmithError(f"{compiler.version} cannot build {name}{suffix}: {build.error}")
        libraries[name][variant] = store_library(source, arch, compiler, build.library.read_bytes())
    return libraries


def untuned_faults(worker: Worker, manifest: Manifest, libraries: Libraries) -> Iterator[tuple[str, Rejection]]:
    """What is wrong with the kernels that serve all other shapes, by name."""
    limit_s = kernel_tuner.CONTRACT_PATIENCE * kernel_tuner.hang_limit_s(0)
    for name in sorted(libraries.keys() - manifest.kernels.keys()):
        try:
            worker.call(
                tasks.check_elsewhere, manifest.spec_of(name), name, libraries[name], manifest.seed, limit_s=limit_s
            )
        except Rejection as rejection:
            yield name, rejection
