"""A replaceable process that runs tasks on the device, so that a kernel that faults or hangs costs one call."""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Self, TypeVar, TypeVarTuple

from gemmsmith.errors import GemmsmithError
from gemmsmith.runtime.tether import tethered
from gemmsmith.targets.device import TF32_OVERRIDES
from gemmsmith.tuning.rejection import Rejection, cause_of

if TYPE_CHECKING:
    from gemmsmith.tuning.bench import Bench

PATIENCE_S = 1800.0  # for calls that run no candidate

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")


@contextlib.contextmanager
def essential(task: Callable[..., object]) -> Iterator[None]:
    try:
        yield
    except Rejection as rejection:
        raise GemmsmithError(f"the worker failed in its {task.__name__} step ({rejection})") from None


class Worker:
    def __init__(self, device: str | None, unset: tuple[str, ...] = ()) -> None:
        """The process runs without the environment variables in `unset`."""
        self.device, self.unset = device, (*unset, *TF32_OVERRIDES, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
        self._process = contextlib.ExitStack()
        self._connection: Connection | None = None
        self._posted: deque[tuple[Callable[..., object], Callable[[Any], object] | None]] = deque()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(
        self, task: Callable[["Bench", *Arguments], Answer], *arguments: *Arguments, limit_s: float = PATIENCE_S
    ) -> Answer:
        """Runs a task: see tasks.py. After a Rejection, the process is gone and the next call starts a fresh one."""
        self.settle()
        self._send(task, arguments)
        answer: Answer = self._receive(limit_s)
        return answer

    def require(self, task: Callable[["Bench", *Arguments], Answer], *arguments: *Arguments) -> Answer:
        """A call whose failure is no candidate's fault."""
        with essential(task):
            return self.call(task, *arguments)

    def post(
        self,
        task: Callable[["Bench", *Arguments], Answer],
        *arguments: *Arguments,
        then: Callable[[Answer], object] | None = None,
    ) -> None:
        """Like `require`, but does not wait. `then` gets the answer, in `settle` or before the next call."""
        self._send(task, arguments)
        self._posted.append((task, then))

    def settle(self) -> None:
        while self._posted:
            task, then = self._posted.popleft()
            with essential(task):
                answer = self._receive(PATIENCE_S)
            if then:
                then(answer)

    def _send(self, task: Callable[..., object], arguments: tuple[object, ...]) -> None:
        connection = self._connection or self._start()
        with contextlib.suppress(ConnectionError):  # a dead process shows when the answer is due
            connection.send((task, arguments))

    def _receive(self, limit_s: float) -> Any:
        connection = self._connection
        assert connection
        try:
            answer = connection.recv() if connection.poll(limit_s) else Rejection("hang", f"no end in {limit_s:.0f} s")
        except (EOFError, OSError):
            answer = Rejection("crash", self._last_words())
        if isinstance(answer, Exception):
            self._stop()
            raise answer
        return answer

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        self._output = output = self._process.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self.device or ""]
        environment = {name: value for name, value in os.environ.items() if name not in self.unset}
        environment["PYTHONPATH"] = os.pathsep.join(one for one in sys.path if one and isinstance(one, str))
        with theirs:
            process = tethered(command, pass_fds=[theirs.fileno()], env=environment, stdout=output, stderr=output)
            self._tether = self._process.enter_context(process)
        self._connection = self._process.enter_context(Connection(ours.detach()))
        return self._connection

    def _stop(self) -> None:
        self._connection = None
        self._posted.clear()
        self._process.close()

    def _last_words(self) -> str:
        status = self._tether.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        ending = f"killed by {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        return ": ".join([ending, *lines[-1:]])


def serve(connection: Connection, device: str | None) -> None:
    gc.disable()  # collecting among torch's modules would slow the start, and then stall timings
    import torch

    from gemmsmith.tuning.bench import Bench

    gc.freeze()
    gc.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a faulting candidate is routine
    bench = None
    while True:
        task, arguments = connection.recv()
        try:
            bench = bench or Bench(device)
            answer = task(bench, *arguments)
        except (Rejection, GemmsmithError) as error:
            answer = error
        except (torch.OutOfMemoryError, MemoryError) as error:
            answer = Rejection("memory", str(error).partition(". GPU")[0])
        except RuntimeError as error:
            answer = Rejection(cause_of(error), str(error).split("\n")[0])
        connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2] or None)
