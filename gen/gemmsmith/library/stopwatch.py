"""In the worker: times torch and the candidates on shape after shape, with operands carved from one random buffer."""

import functools
import math
import os
from pathlib import Path

import torch
from torch import Tensor

from gemmsmith.library.log import Fault
from gemmsmith.library.tasks import TORCH, Times
from gemmsmith.ops.matmul.runtime.kernel import Launcher
from gemmsmith.ops.matmul.runtime.selector import Shape
from gemmsmith.ops.matmul.spec import KernelSpec
from gemmsmith.runtime.plan import LaunchError, Layout
from gemmsmith.targets.timing import Rival, burst_us, wait
from gemmsmith.tuning.rejection import Rejection

GAP = 512  # elements, so that B starts as well aligned as an allocation
BURST_US, MOST_CALLS = 500, 6
CLOSE = 1.4  # to the best, and so worth a second burst
SURE_US = 3000  # a first call this slow stands, unless it is close or the host was loading its kernels
PATIENCE_US = 1e6  # of the device's time, after which no further candidate starts on a shape
PLAINLY_WRONG = {4: 0.01, 2: 0.5}  # by an element's bytes: the distance from torch's result, over a typical output


class Stopwatch:
    def __init__(self, spec: KernelSpec, where: torch.device, elements: int, seed: int, marker: Path) -> None:
        self.spec, self.where = spec, where
        self.marker = os.open(marker, os.O_WRONLY | os.O_CREAT, 0o600)
        self.launcher = functools.cache(Launcher)
        generator = torch.Generator(where).manual_seed(seed)
        self.buffer = torch.empty(elements + GAP, dtype=getattr(torch, spec.dtype), device=where)
        for part in self.buffer.split(1 << 28):
            part.normal_(generator=generator)
        if where.type == "cuda":
            torch.mm(*self.operands(Shape(1, 16, 16, 16)))
            # Freed at once, it is what torch carves all results and workspaces from, with no call to the driver.
            torch.empty(torch.cuda.mem_get_info(where)[0] // 2, dtype=torch.uint8, device=where)

    def operands(self, shape: Shape) -> tuple[Tensor, Tensor]:
        def carve(start: int, count: int, rows: int, columns: int, transposed: bool) -> Tensor:
            if transposed:
                return carve(start, count, columns, rows, False).mT
            stack = self.buffer[start : start + count * rows * columns].view(count, rows, columns)
            return stack[0] if shape.batch == 1 else stack.expand(shape.batch, -1, -1)

        a = carve(0, shape.a_count, shape.m, shape.k, shape.transpose_a)
        return a, carve(math.ceil(shape.a_elements / GAP) * GAP, shape.b_count, shape.k, shape.n, shape.transpose_b)

    def race(self, shape: Shape, libraries: dict[int, Path]) -> tuple[dict[int, Times], list[Fault]]:
        """By candidate, and TORCH. Every result is also compared with torch's. The likely winners come first."""
        self.mark(TORCH)
        a, b = self.operands(shape)
        torchs = functools.partial(torch.mm if shape.batch == 1 else torch.bmm, a, b)
        rivals: dict[int, Rival] = {TORCH: torchs}
        expected = torchs()
        times, faults, c = {TORCH: burst_us(torchs, self.where, 1)}, [], a.new_empty(expected.shape)
        if times[TORCH][0] < SURE_US:  # now, while the host's caches still hold torch's code
            times[TORCH] = self.again(torchs, self.again(torchs, times[TORCH]))
        kernel = self.spec.kernel("")._replace(transpose_a=shape.transpose_a, transpose_b=shape.transpose_b)
        for candidate, library in libraries.items():
            if len(times) > 1 and sum(device_us - host_us for device_us, host_us in times.values()) > PATIENCE_US:
                break
            self.mark(candidate)
            try:
                plan = self.launcher(kernel, library).plan((a, b, None), [Layout(c.shape, c.dtype)])
                run = functools.partial(plan.run, (a, b, None))  # as a hit under `use`: the allocations and the launch
                first = burst_us(functools.partial(run, [c.fill_(torch.nan)]), self.where, 1)
                low, high = c.sub_(expected).aminmax()
                if not (miss := float(high.maximum(-low))) <= PLAINLY_WRONG[c.element_size()] * math.sqrt(shape.k):
                    raise Rejection("wrong", f"an output is {miss:.3g} away from torch's")
                times[candidate], rivals[candidate] = first, run
            except torch.OutOfMemoryError:
                continue
            except Rejection as rejection:
                faults.append(Fault(candidate, rejection.cause, rejection.detail))
            except LaunchError as error:
                wait(self.where)  # raises if the device is lost with it
                faults.append(Fault(candidate, "launch", str(error)))
        del c, expected

        for turn in range(2):
            best_us = min((times[candidate][0] for candidate in rivals if candidate != TORCH), default=0)
            for candidate, rival in rivals.items():
                device_us, host_us = times[candidate]
                close = candidate == TORCH or device_us < CLOSE * best_us + 3
                turns = close + 1 if device_us - host_us < SURE_US else close
                if turn < turns:
                    self.mark(candidate)
                    times[candidate] = self.again(rival, times[candidate])
        self.mark(TORCH)
        return times, faults

    def again(self, rival: Rival, before: Times) -> Times:
        """The better of two timings. After dozens of other libraries, a first call is slow on the host."""
        if before[0] < BURST_US:
            rival()
        device_us, host_us = burst_us(rival, self.where, max(1, min(MOST_CALLS, int(BURST_US / before[0]))))
        return min(device_us, before[0]), min(host_us, before[1])

    def mark(self, candidate: int) -> None:
        """Says who is running, for whoever finds this process dead."""
        os.pwrite(self.marker, f"{candidate:8}".encode(), 0)


stopwatch = functools.lru_cache(maxsize=1)(Stopwatch)
