"""Has torch.utils.checkpoint compute a composite site's call again in the way that it was first computed.

It needs the same tensors to be saved both times, and a composite site saves other ones than torch's decomposition does.
Yet a block may end, or begin, between a forward pass and its backward pass.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.protocol.operator import BaseCall
from gemmsmith.serving.intercept import intercepted
from gemmsmith.serving.sites import BaseSite, Handler

NOT_FIRST = "it is computed again for a checkpoint, and was torch's the first time"

_running = threading.local()


class Recomputation:
    """Stands for a checkpoint's function, and hooks the calls again if their block has ended."""

    def __init__(self, function: Callable[..., Any], op: str, is_open: Callable[[], bool]) -> None:
        self.function, self.op, self.is_open = function, op, is_open
        self.handlers: dict[BaseCall, Handler] = {}

    def __call__(self, *arguments: Any) -> Any:
        before, _running.now = getattr(_running, "now", None), self
        try:
            with contextlib.ExitStack() as stack:
                if torch._C._len_torch_dispatch_stack():  # a mode, which would keep the calls from their site
                    stack.enter_context(_disable_current_modes())
                if not self.is_open():
                    stack.enter_context(intercepted(self.handle, {self.op: ("cpu", "cuda")}))
                return self.function(*arguments)
        finally:
            _running.now = before

    def handle(self, site: BaseSite, call: BaseCall, x: Any, by_torch: Callable[[], Any]) -> Any:
        handler = self.handlers.get(call) if getattr(_running, "now", None) is self else None
        return handler(site, call, x, by_torch) if handler else by_torch()


def note_first_pass(call: BaseCall, handler: Handler, is_open: Callable[[], bool]) -> None:
    """If this call is inside a checkpoint, `handler` will take it again."""
    if not (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)):
        return
    if getattr(pack := hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        for frame in (cell.cell_contents for cell in pack.__closure__ or ()):
            if hasattr(frame, "recompute_fn"):
                if not isinstance(frame.recompute_fn, Recomputation):
                    frame.recompute_fn = Recomputation(frame.recompute_fn, call.op, is_open)
                frame.recompute_fn.handlers[call] = handler


def was_torchs(call: BaseCall) -> bool:
    """Whether a checkpoint is now repeating this call, and no site took it the first time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not hooks or not getattr(hooks[1], "__qualname__", "").startswith("_recomputation_hook."):
        return False
    return not (now := getattr(_running, "now", None)) or call not in now.handlers
