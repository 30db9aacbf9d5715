"""Times whole calls, side by side. docs/benchmarks.md gives the reasons."""

import time
from collections.abc import Callable, Sequence

import torch

Rival = Callable[[], object]

FLUSH_BYTES = 256 << 20
BURST = 4
HEAD_START_CYCLES = 200_000  # a call
CPU_SAMPLE_US = 300


def race(rivals: Sequence[Rival], where: torch.device, rounds: int = 12) -> list[list[list[float]]]:
    """Microseconds by rival, round and call. Rivals take turns in bursts, after one round that does not count."""
    timer = _race_on_cpu if where.type == "cpu" else _race_on_gpu
    return [bursts[1:] for bursts in timer(rivals, where, rounds + 1)]


def back_to_back_us(rival: Rival, where: torch.device, seconds: float) -> float:
    """Wall time a call, the host's share included, when `rival` has the device to itself for `seconds`."""
    calls, spent_us = 1, _wall_us(rival, where, 1)
    while spent_us < seconds * 0.05e6:
        calls *= 4
        spent_us = _wall_us(rival, where, calls)
    calls = max(1, round(calls * seconds * 1e6 / spent_us))
    return _wall_us(rival, where, calls) / calls


def _wall_us(rival: Rival, where: torch.device, calls: int) -> float:
    wait = getattr(torch, where.type).synchronize
    wait(where)
    start = time.perf_counter()
    for _ in range(calls):
        rival()
    wait(where)
    return (time.perf_counter() - start) * 1e6


def _race_on_cpu(rivals: Sequence[Rival], where: torch.device, rounds: int) -> list[list[list[float]]]:
    repeats = [1 + int(CPU_SAMPLE_US / min(_wall_us(rival, where, 1) for _ in range(2))) for rival in rivals]
    times: list[list[list[float]]] = [[] for _ in rivals]
    for _ in range(rounds):
        for rival, calls, bursts in zip(rivals, repeats, times, strict=True):
            bursts.append([_wall_us(rival, where, calls) / calls for _ in range(BURST)])
    return times


def _race_on_gpu(rivals: Sequence[Rival], where: torch.device, rounds: int) -> list[list[list[float]]]:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=where)

    def span(rival: Rival) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        rival()
        end.record()
        return start, end

    with torch.cuda.device(where):
        # The host gets far enough ahead that a slow or busy one never leaves the GPU waiting inside a span.
        torch.cuda._sleep(HEAD_START_CYCLES * BURST * rounds * len(rivals))
        turns = [[[span(rival) for _ in range(BURST)] for rival in rivals] for _ in range(rounds)]
        torch.cuda.synchronize()
    return [
        [[start.elapsed_time(end) * 1e3 for start, end in burst] for burst in bursts]
        for bursts in zip(*turns, strict=True)
    ]
