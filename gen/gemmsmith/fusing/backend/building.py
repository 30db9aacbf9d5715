"""Builds kernels while Inductor compiles the rest."""

import contextlib
import threading
import time
from collections.abc import Collection, Sequence

from gemmsmith.fusing.backend.fused import Jobs
from gemmsmith.runtime.cache import cached_libraries, find_library
from gemmsmith.runtime.compiling import Aside, usable_cores
from gemmsmith.serving import builds
from gemmsmith.serving.builds import BuildJob

POLL_S = 0.2


def build_in_turns(jobs: Sequence[BuildJob]) -> None:
    """A few at a time. Builds hold a lock, so another process would otherwise wait for all of these."""
    for arch in {job.arch for job in jobs}:
        codes, cores = builds.unbuilt([job.code for job in jobs if job.arch == arch], arch), usable_cores()
        for first in range(0, len(codes), cores):
            time.sleep(POLL_S)  # for whoever waits to take the lock
            with contextlib.suppress(RuntimeError), builds.one_process_at_a_time():  # loading it will tell
                cached_libraries(codes[first : first + cores], arch)


class Builders:
    """Each graph's kernels start at once, beside those of the graphs before it."""

    def __init__(self) -> None:
        self.threads: dict[threading.Thread, Collection[BuildJob]] = {}  # with those jobs that this run needs

    def start(self, wanted: Sequence[Jobs]) -> None:
        busy = {thread: jobs for thread, jobs in self.threads.items() if thread.is_alive()}
        begun = {job for jobs in busy.values() for job in jobs}
        needed, later = (dict.fromkeys(x for jobs in wanted for x in jobs[turn] if x not in begun) for turn in range(2))

        def build() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # loading it will tell
                builds.build(needed, hook=False)

        def build_later() -> None:
            for thread in firsts:
                thread.join()
            with contextlib.suppress(OSError):  # also once the program has ended
                build_in_turns([job for job in later if job not in needed])

        firsts = [*busy, first := Aside(build, "gemmsmith's kernels")]
        self.threads = busy | {first: needed, Aside(build_later, "gemmsmith's kernels for other sizes"): ()}

    def wait_for(self, job: BuildJob) -> None:
        """If it is under way."""
        for thread, jobs in self.threads.items():
            while job in jobs and thread.is_alive() and not find_library(*job):
                thread.join(POLL_S)

    def join(self) -> None:
        for thread in self.threads:
            thread.join()
