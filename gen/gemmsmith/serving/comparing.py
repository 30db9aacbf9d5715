"""`compare=True`: the first calls of each kind are also run by torch, timed on both sides, and judged.

That happens while the server decides about a call, and the call itself then takes its usual way. The decision expires
at once, so that the hook asks about the next one too.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving import reruns
from gemmsmith.serving.catalogue import Catalogue
from gemmsmith.serving.prospects import Prospect, prospect_of
from gemmsmith.serving.providers import Pick, first_that_works
from gemmsmith.serving.server import HookDecision, Server
from gemmsmith.serving.sites import BaseSite, Launch
from gemmsmith.serving.stats import NOT_BUILT, Stats, Tally
from gemmsmith.targets import probe

FIRST_CALLS = 3
# Sizes that keep changing make endless kinds. So past this many seconds, comparing gets only this share of the run.
FREE_S, MOST_SHARE = 30.0, 0.1
PAUSE_NS = 10**9  # until a kind that had to wait is looked at again
STUCK_S = 10.0  # at the end, a GPU is waited for only so long
AT_ONCE = 1  # as a decision's `until_ns`

CAPTURED = "it ran only while a CUDA graph was captured"
NO_TIME = "comparing had used up its time"


@dataclass
class Findings:
    """About one kind of call, either as a hit or as a miss."""

    attempts: int = 0
    times_us: list[list[float]] = field(default_factory=list)  # for each compared call: torch's, and for a hit ours
    verdicts: list[Verdict] = field(default_factory=list)
    kernel: str | None = None
    trouble: str | None = None  # why the last call was not compared
    prospect: Prospect = field(default_factory=Prospect)


def breach(call: BaseCall, kernel: str | None, verdict: Verdict) -> str:
    return f"WRONG RESULTS: {kernel} is worse than the accuracy contract allows for {call}: {verdict}"


class Comparison:
    """What has been found in one block, or in one process of `run`."""

    of_command: ClassVar["Comparison | None"] = None  # under `run --compare`, the program's own blocks add to this one

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.pid, self.lock = say, os.getpid(), threading.RLock()
        self.findings: dict[tuple[BaseCall, bool], Findings] = {}  # by call, and whether it is served
        self.unhooked = Stats()  # the calls that only comparing sees, which must not show in the program's counts
        self.counted = [self.unhooked]
        self.gpus: set[torch.device] = set()
        self.started = time.monotonic()
        self.ended: float | None = None
        self.aside_s = {"comparing": 0.0, "compiling": 0.0}
        self.met_graphs = False

    @property
    def run_s(self) -> float:
        """The program's own time."""
        return max((self.ended or time.monotonic()) - self.started - sum(self.aside_s.values()), 1e-6)

    @contextlib.contextmanager
    def clock(self) -> Iterator[None]:
        self.started = time.monotonic()
        try:
            yield
            self.wait_for_gpus()
        finally:
            self.ended = time.monotonic()

    def wait_for_gpus(self) -> None:
        """What is still queued belongs to the run."""
        deadline = time.monotonic() + STUCK_S
        for where in self.gpus.copy() if os.getpid() == self.pid else ():
            with contextlib.suppress(RuntimeError), torch.cuda.device(where):  # the program will meet that error too
                while not (is_capturing(where) or torch.cuda.current_stream().query()) and time.monotonic() < deadline:
                    time.sleep(1e-4)

    @contextlib.contextmanager
    def aside(self, activity: str, where: torch.device) -> Iterator[None]:
        """Time that is not the program's. The work that it has queued on this stream still is."""
        with self.lock if os.getpid() == self.pid else contextlib.nullcontext():  # a fork may lack the lock's holder
            if where.type == "cuda" and not is_capturing(where):
                self.gpus.add(where)
                torch.cuda.current_stream(where).synchronize()
            began = time.monotonic()
            try:
                yield
            finally:
                self.aside_s[activity] += time.monotonic() - began

    def see(self, site: BaseSite, call: BaseCall, x: Any, launch: Launch | None) -> int:
        """Compares the call if it is among the first. Returns when to be asked again, as a decision's `until_ns`."""
        if os.getpid() != self.pid:  # a fork reports nothing
            return 0
        where, findings = x[0].device, self.findings.setdefault((call, launch is not None), Findings())
        if findings.attempts >= FIRST_CALLS:
            return 0
        if is_capturing(where):
            findings.trouble, self.met_graphs = CAPTURED, True
            return AT_ONCE
        if self.aside_s["comparing"] > max(FREE_S, MOST_SHARE * self.run_s):
            findings.trouble = NO_TIME
            return time.monotonic_ns() + PAUSE_NS
        findings.attempts += 1
        findings.kernel = launch.name if launch else None
        try:
            with self.aside("comparing", where):
                self.measure(findings, site, call, x, launch)
        except Exception as error:  # if the cause is not ours, the call itself is about to meet it
            short = isinstance(error, torch.OutOfMemoryError | MemoryError)
            findings.trouble = "no memory to compare it" if short else f"comparing failed: {error}".partition("\n")[0]
        return AT_ONCE if findings.attempts < FIRST_CALLS else 0

    def measure(self, findings: Findings, site: BaseSite, call: BaseCall, x: Any, launch: Launch | None) -> None:
        def judged(verdict: Verdict) -> None:
            if not verdict.passed and all(one.passed for one in findings.verdicts):  # the run may go on for days
                self.say(f"gemmsmith: {breach(call, findings.kernel, verdict)}")
            findings.verdicts.append(verdict)

        if not (times_us := reruns.measure(site, call, x, launch, judged)):
            findings.trouble, findings.attempts = "it cannot be run a second time", FIRST_CALLS
            return
        if not (launch or call.obstacle or findings.times_us):
            findings.prospect = prospect_of(call, probe.describe(x[0].device))
        findings.times_us.append(times_us)


def is_capturing(where: torch.device) -> bool:
    if where.type != "cuda":
        return False
    with torch.cuda.device(where):
        return torch.cuda.is_current_stream_capturing()


class ComparingServer(Server):
    """It is shown every call. `served` holds, by operator, the kinds of device that a plain Server would be shown."""

    def __init__(
        self, catalogue: Catalogue, stats: Stats, served: Mapping[str, Collection[str]], comparison: Comparison
    ) -> None:
        super().__init__(catalogue, stats)
        self.served, self.comparison, self.thread = served, comparison, threading.local()
        comparison.counted.append(stats)

    def serves(self, call: BaseCall) -> bool:
        return call.device in self.served.get(call.op, ())

    def tally(self, call: BaseCall, reason: str | None) -> Tally:
        return (self.stats if self.serves(call) else self.comparison.unhooked).tally(call, reason)

    def would_take(self, call: BaseCall, device: torch.device) -> bool:
        return self.serves(call) and super().would_take(call, device)

    def choose(self, site: BaseSite, call: BaseCall, x: Any, kernel_below: object) -> Launch | str:
        if call.obstacle or self.serves(call):
            return super().choose(site, call, x, kernel_below)
        return first_that_works(self.providers(call, x[0].device), call, site.shapes(call, x), lambda _: NOT_BUILT)

    def load(self, site: BaseSite, pick: Pick, companions: Callable[[], Sequence[Pick]]) -> Any:
        """A first run waits for builds that later ones find in the cache."""
        with self.comparison.aside("compiling", torch.device("cpu")):
            return super().load(site, pick, companions)

    def decide(self, site: BaseSite, call: BaseCall, x: Any, kernel_below: object, no_memory: bool) -> HookDecision:
        decision = super().decide(site, call, x, kernel_below, no_memory)
        if decision.until_ns or getattr(self.thread, "is_compared", False):  # memory is short, or it has just been
            return decision
        return decision._replace(until_ns=self.comparison.see(site, call, x, decision.launch))

    def serve(self, site: BaseSite, call: BaseCall, x: Any, by_torch: Callable[[], Any], key: Hashable = None) -> Any:
        """With a `key`, the native hook has had this very call decided already."""
        self.thread.is_compared = key is not None
        try:
            return super().serve(site, call, x, by_torch, key)
        finally:
            self.thread.is_compared = False

    def launch(self, site: BaseSite, launch: Launch, call: BaseCall, x: Any) -> Any:
        self.thread.is_compared = False  # its parts are calls of their own
        return super().launch(site, launch, call, x)
