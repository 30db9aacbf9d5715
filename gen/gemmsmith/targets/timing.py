"""Times whole calls, side by side. docs/benchmarks.md gives the reasons."""

import time
from collections.abc import Callable, Sequence

import torch

Rival = Callable[[], object]

FLUSH_BYTES = 256 << 20
BURST = 4
# For each call, the GPU sleeps this long first, so that the host has queued them all by the time that it starts.
HEAD_START_CYCLES, BURST_HEAD_START_CYCLES = 200_000, 120_000
CPU_SAMPLE_US = 300


def race(rivals: Sequence[Rival], where: torch.device, rounds: int = 12) -> list[list[list[float]]]:
    """Microseconds by rival, round and call. Rivals take turns in bursts, after one round that does not count."""
    timer = _race_on_cpu if where.type == "cpu" else _race_on_gpu
    return [list(bursts[1:]) for bursts in zip(*timer(rivals, where, rounds + 1), strict=True)]


def back_to_back_us(rival: Rival, where: torch.device, seconds: float) -> float:
    """Wall time a call, the host's share included, when `rival` has the device to itself for `seconds`."""
    calls, spent_us = 1, wall_us(rival, where, 1)
    while spent_us < seconds * 0.05e6:
        calls *= 4
        spent_us = wall_us(rival, where, calls)
    calls = max(1, round(calls * seconds * 1e6 / spent_us))
    return wall_us(rival, where, calls) / calls


def burst_us(rival: Rival, where: torch.device, calls: int) -> tuple[float, float]:
    """A call's time on the device and on the host, with warm caches. On a CPU, all of it counts as the device's."""
    if where.type == "cpu":
        return host_us(rival, calls) / calls, 0.0
    torch.cuda._sleep(BURST_HEAD_START_CYCLES * (calls + 1))
    start, end, issue_us = _between_events(rival, calls)
    end.synchronize()
    return max(start.elapsed_time(end) * 1e3 / calls, 0.1), issue_us / calls


def wait(where: torch.device) -> None:
    getattr(torch, where.type).synchronize(where)


def host_us(rival: Rival, calls: int) -> float:
    """Of all the calls together, without waiting for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        rival()
    return (time.perf_counter() - start) * 1e6


def wall_us(rival: Rival, where: torch.device, calls: int) -> float:
    """The same, until the device has finished them."""
    wait(where)
    start = time.perf_counter()
    host_us(rival, calls)
    wait(where)
    return (time.perf_counter() - start) * 1e6


def _between_events(rival: Rival, calls: int) -> tuple[torch.cuda.Event, torch.cuda.Event, float]:
    """Queues the calls on the GPU. Also returns the microseconds that the host took for them."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    issue_us = host_us(rival, calls)
    end.record()
    return start, end, issue_us


def _race_on_cpu(rivals: Sequence[Rival], where: torch.device, rounds: int) -> list[list[list[float]]]:
    """By round, rival and call, as on a GPU."""
    repeats = [(one, 1 + int(CPU_SAMPLE_US / min(wall_us(one, where, 1) for _ in range(2)))) for one in rivals]
    return [[[wall_us(one, where, n) / n for _ in range(BURST)] for one, n in repeats] for _ in range(rounds)]


def _race_on_gpu(rivals: Sequence[Rival], where: torch.device, rounds: int) -> list[list[list[float]]]:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=where)

    def span(rival: Rival) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        flush.zero_()
        return _between_events(rival, 1)[:2]

    with torch.cuda.device(where):
        torch.cuda._sleep(HEAD_START_CYCLES * BURST * rounds * len(rivals))
        turns = [[[span(rival) for _ in range(BURST)] for rival in rivals] for _ in range(rounds)]
        torch.cuda.synchronize()
    return [[[start.elapsed_time(end) * 1e3 for start, end in burst] for burst in turn] for turn in turns]
