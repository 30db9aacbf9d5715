"""What a comparison amounts to, by kind of call and by operator."""

import bisect
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from gemmsmith.artifact.measurement import Verdict
from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.comparing import Comparison, Findings, breach
from gemmsmith.serving.stats import MOST_COMMANDS, Miss
from gemmsmith.targets.device import LEAST_GAIN

MOST_KINDS = 12  # in the table
MOST_BREACHES = 5


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.ours.norm), default=None)


def errors_as_json(verdict: Verdict | None) -> dict[str, Any]:
    if not verdict:
        return dict.fromkeys(("error", "torch_error", "worst_entry", "torch_worst_entry", "within_contract"))
    norms = {"error": verdict.ours.norm, "torch_error": verdict.torch.norm}
    entries = {"worst_entry": verdict.ours.entry, "torch_worst_entry": verdict.torch.entry}
    return norms | entries | {"within_contract": verdict.passed}


@dataclass
class Kind:
    """All calls of one kind that were served, or that stayed with torch for one reason."""

    product: BaseCall
    reason: str | None  # None if they were served
    calls: int
    findings: Findings
    torch_us: float | None = None  # a call. None if it is not known
    time_us: float | None = None  # a call as it ran: on our kernel, or else by torch

    def __post_init__(self) -> None:
        if rounds := self.findings.times_us[:]:
            self.torch_us, self.time_us = (statistics.median(one[side] for one in rounds) for side in (0, -1))

    @property
    def time_s(self) -> float:
        return self.calls * (self.time_us or 0) / 1e6

    @property
    def saved_s(self) -> float:
        return self.calls * (self.torch_us or 0) / 1e6 - self.time_s

    @property
    def verdict(self) -> Verdict | None:
        return worst(self.findings.verdicts[:])

    @property
    def command(self) -> str | None:
        return Miss(self.product, self.reason, self.calls).command if self.reason else None

    @property
    def gain_at_most(self) -> float | None:
        """By peak rates, if tuning may help."""
        least_us = self.findings.prospect.least_us
        return max(self.torch_us / least_us, 1.0) if least_us and self.torch_us and self.command else None

    @property
    def likeness(self) -> tuple[Hashable, ...]:
        """Kinds with the same answers are alike in speed. The first says more than the second."""
        call, served = self.product, self.reason is None
        return (served, call.tuned_with()[1]), (served, call.op, call.device, call.dtype, call.precision)

    def as_json(self) -> dict[str, Any]:
        names = ("reason", "calls", "time_us", "torch_us", "time_s", "saved_s", "gain_at_most", "command")
        findings, prospect = self.findings, self.findings.prospect
        return (
            {"op": self.product.op, "product": asdict(self.product), "served": not self.reason}
            | {name: getattr(self, name) for name in names}
            | {"kernel": findings.kernel, "calls_compared": len(findings.times_us)}
            | {"not_compared": None if findings.times_us else findings.trouble or self.reason}
            | errors_as_json(self.verdict)
            | {"shipped_gain": prospect.shipped_gain, "shipped_on": prospect.shipped_on}
        )


def estimate(kinds: Sequence[Kind]) -> None:
    """Gives those that were not compared the times of the nearest that was, scaled by FLOPs."""
    if not (unknown := [kind for kind in kinds if kind.torch_us is None and not kind.product.obstacle]):
        return
    known: dict[Hashable, list[Kind]] = defaultdict(list)
    for kind in sorted(kinds, key=lambda kind: kind.product.flops):
        for likeness in kind.likeness if kind.torch_us and kind.product.flops else ():
            known[likeness].append(kind)
    for kind in unknown:
        if alike := next((known[likeness] for likeness in kind.likeness if likeness in known), None):
            flops = kind.product.flops
            place = bisect.bisect(alike, flops, key=lambda one: one.product.flops)
            near = min(alike[max(place - 1, 0) : place + 1], key=lambda one: abs(one.product.flops - flops))
            times = (near.torch_us or 0, near.time_us or 0)
            kind.torch_us, kind.time_us = (time_us * flops / near.product.flops for time_us in times)


def kinds_of(comparison: Comparison) -> list[Kind]:
    """The costliest first."""
    calls: Counter[tuple[BaseCall, str | None]] = Counter()
    for stats in comparison.counted[:]:
        calls.update({(product, None): count for product, count in stats.served.items()} | dict(stats.left))

    def findings_of(call: BaseCall, served: bool) -> Findings:
        """A miss for lack of memory, say, is not compared. torch's time is known from the hits."""
        hit = comparison.findings.get((call, True), Findings())
        return comparison.findings.get((call, served)) or Findings(times_us=[one[:1] for one in hit.times_us[:]])

    kinds = [Kind(call, reason, count, findings_of(call, not reason)) for (call, reason), count in calls.items()]
    estimate(kinds)
    return sorted(kinds, key=lambda kind: (-kind.time_s, -kind.calls * kind.product.flops))


def duration(seconds: float) -> str:
    unit, factor = next((x for x in (("s", 1), ("ms", 1e3)) if abs(seconds) * x[1] >= 1), ("us", 1e6))
    value = seconds * factor
    return f"{value:.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}" if value else "0"


def columns(rows: Sequence[Sequence[str]], text: int) -> list[str]:
    """That one holds text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if place == text else str.rjust for place in range(len(widths))]
    cells = ((align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)) for row in rows)
    return ["  ".join(["", *row]).rstrip() for row in cells]


def error_cells(verdict: Verdict | None) -> list[str]:
    if not verdict:
        return ["-", "-"]
    return ["WRONG " * (not verdict.passed) + f"{verdict.ours.norm:.1e}", f"{verdict.torch.norm:.1e}"]


class Summary:
    """As things stand now. It does not call CUDA, since the thread that saves --stats makes one too."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.run_s = comparison, comparison.run_s

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds_of(self.comparison)

    @property
    def saved_s(self) -> float:
        return sum(kind.saved_s for kind in self.kinds)

    @property
    def by_operator(self) -> dict[str, list[Kind]]:
        ops = dict.fromkeys(kind.product.op for kind in self.kinds)
        return {op: [kind for kind in self.kinds if kind.product.op == op] for op in ops}

    @property
    def breaches(self) -> list[str]:
        found = ((call, x.kernel, worst(x.verdicts[:])) for (call, _), x in self.comparison.findings.copy().items())
        lines = [breach(call, kernel, verdict) for call, kernel, verdict in found if verdict and not verdict.passed]
        more = len(lines) - MOST_BREACHES
        return lines[:MOST_BREACHES] + [f"WRONG RESULTS for {more} more kinds of call"] * (more > 0)

    def totals(self, kinds: Sequence[Kind]) -> dict[str, Any]:
        time_s, saved_s = sum(kind.time_s for kind in kinds), sum(kind.saved_s for kind in kinds)
        hits = sum(kind.calls for kind in kinds if not kind.reason)
        counts = {"calls": sum(kind.calls for kind in kinds), "hits": hits}
        return counts | {"time_s": time_s, "share": time_s / self.run_s, "saved_s": saved_s}

    def overview(self) -> dict[str, Any]:
        operators = {
            op: self.totals(kinds) | errors_as_json(worst(filter(None, (kind.verdict for kind in kinds))))
            for op, kinds in self.by_operator.items()
        }
        whole = {"run_s": self.run_s, "saved_s": self.saved_s}
        whole |= {f"{activity}_s": seconds for activity, seconds in self.comparison.aside_s.items()}
        return whole | {"within_contract": not self.breaches, "operators": operators}

    def as_json(self) -> dict[str, Any]:
        return {"compared": [kind.as_json() for kind in self.kinds], "comparison": self.overview()}

    def __str__(self) -> str:
        if not self.kinds:
            return "Nothing was compared: the program ran no matrix product and no attention that can be seen."
        aside = (f"{duration(seconds)} of {name}" for name, seconds in self.comparison.aside_s.items() if seconds > 0.1)
        head = f"The run took {duration(self.run_s)}{f', not counting {x}' if (x := ' and '.join(aside)) else ''}."
        if any(not kind.reason and kind.torch_us for kind in self.kinds):
            alone_s = max(self.run_s + self.saved_s, 0)
            head += f" On torch alone it would take about {duration(alone_s)}: {alone_s / self.run_s:.2f}x as long."
        tables = [*self.operator_table(), "", *self.kind_table()]
        return "\n".join([head, *tables, *self.prospects(), *self.remarks(), *self.judgement()])

    def operator_table(self) -> list[str]:
        rows = [["", "calls", "served", "time", "share of the run", "time saved", "worst error", "torch's"]]
        for kinds in self.by_operator.values():
            totals, verdict = self.totals(kinds), worst(filter(None, (kind.verdict for kind in kinds)))
            times = [duration(totals["time_s"]), f"{totals['share']:.1%}", duration(totals["saved_s"])]
            name = kinds[0].product.plural.removeprefix("calls of ")
            rows.append([name, f"{totals['calls']}", f"{totals['hits']}", *times, *error_cells(verdict)])
        return columns(rows, text=0)

    def kind_table(self) -> list[str]:
        rows = [["calls", "share", "ours a call", "torch's", "gain", "error", "torch's", ""]]
        for kind in self.kinds[:MOST_KINDS]:
            own = torchs = share = gain = "-"
            if kind.torch_us and kind.time_us:
                torchs, share = duration(kind.torch_us / 1e6), f"{kind.time_s / self.run_s:.1%}"
                if not kind.reason:
                    own, gain = duration(kind.time_us / 1e6), f"{kind.torch_us / kind.time_us:.2f}x"
            name = f"{kind.product}: {kind.reason}" if kind.reason else str(kind.product)
            rows.append([f"{kind.calls}", share, own, torchs, gain, *error_cells(kind.verdict), name])
        more = len(self.kinds) - MOST_KINDS
        return columns(rows, text=7) + [f"  and {more} more"] * (more > 0)

    def prospects(self) -> Iterator[str]:
        """For the costliest calls that tuning may help."""
        hopeful = [kind for kind in self.kinds if kind.command and (kind.gain_at_most or LEAST_GAIN) >= LEAST_GAIN]
        if not hopeful:
            if any(kind.gain_at_most for kind in self.kinds):
                yield "By this GPU's peak rates, nothing that stayed with torch could gain much."
            return
        gains = ((kind, kind.gain_at_most) for kind in hopeful if not kind.product.decomposed)
        most_s = sum(kind.time_s * (1 - 1 / gain) for kind, gain in gains if gain)
        yield "What could gain" + f" (by this GPU's peak rates, at most {duration(most_s)} in all)" * (most_s > 0) + ":"
        for kind in hopeful[:MOST_COMMANDS]:
            prospect, facts = kind.findings.prospect, [f"{kind.time_s / self.run_s:.1%} of the run"]
            if kind.gain_at_most:
                facts.append(f"at most {kind.gain_at_most:.1f}x here")
            if prospect.shipped_gain:
                facts.append(f"about {prospect.shipped_gain:.1f}x with the shipped library on {prospect.shipped_on}")
            yield f"  {kind.product}: {', '.join(facts)}"
            yield f"    {kind.command}"
        if len(hopeful) > MOST_COMMANDS:
            yield f"  To tune all {len(hopeful)} kinds, `gemmsmith record` the program, and give that file to `tune`."
        if shipped := [(kind, gain) for kind in hopeful if (gain := kind.findings.prospect.shipped_gain)]:
            time_s, gpu = sum(kind.time_s for kind, _ in shipped), shipped[0][0].findings.prospect.shipped_on
            yield (
                f"  On {gpu}, the shipped libraries take calls that make up {time_s / self.run_s:.1%} of this run,"
                f" at about {time_s / sum(kind.time_s / gain for kind, gain in shipped):.1f}x torch's speed there."
            )

    def remarks(self) -> Iterator[str]:
        troubles: Counter[tuple[str, bool]] = Counter()
        for kind in self.kinds:
            if not kind.findings.times_us:
                troubles[kind.findings.trouble or str(kind.reason), kind.torch_us is None] += kind.calls
        for (trouble, unknown), calls in troubles.most_common(MOST_COMMANDS):
            times = "are left out" if unknown else "are scaled from similar calls"
            yield f"Note: {calls} calls were not timed ({trouble}). Their times {times}."
        if any(kind.reason and kind.product.decomposed and kind.torch_us for kind in self.kinds):
            yield "Note: torch computes some calls from others, whose time is then in both shares."
        if self.comparison.met_graphs:
            yield "Note: replays of CUDA graphs are not counted, so their time and what they save are left out."

    def judgement(self) -> list[str]:
        if wrong := self.breaches:
            return [*(f"!!! {line}" for line in wrong), "!!! Do not trust this run: run the program without gemmsmith."]
        verdicts = [kind.verdict for kind in self.kinds if not kind.reason]
        judged, hits = sum(map(bool, verdicts)), len(verdicts)
        rest = f" The other {hits - judged} were not judged." * (judged < hits)
        return [f"The accuracy contract held for {judged} of {hits} kinds of served call.{rest}"] * (hits > 0)
