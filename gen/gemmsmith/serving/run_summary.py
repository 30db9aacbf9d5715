"""What each process of `gemmsmith run` says at its end, and its --stats file."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from gemmsmith.serving.autosave import Autosave
from gemmsmith.serving.endings import at_exit
from gemmsmith.serving.stats import Stats


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which cannot be written again and again."""
    return (path.is_symlink() and path.parts[1] in ("dev", "proc")) or (path.exists() and not path.is_file())


@contextlib.contextmanager
def summarized(stats: Stats, order: dict[str, Any], say: Callable[[str], None]) -> Iterator[None]:
    pid, given, written = os.getpid(), Path(order["stats"] or os.devnull), dict[Path, str]()

    def name() -> str | None:
        """Of this process among the program's. None if it has nothing to report."""
        if os.getpid() != pid:  # a fork holds its parent's counts
            return None
        if pid != order["pid"] and not stats.hits and (get_worker_info() or not (stats.misses or stats.compared)):
            return None  # a DataLoader starts its workers anew in each epoch
        rank = os.environ.get("RANK")
        if pid == order["pid"]:
            return "" if rank is None else f"rank{rank}"
        return f"pid{pid}" if rank in (None, order["rank"]) else f"rank{rank}"  # a rank's child inherits its number

    def save() -> None:
        if (who := name()) is None:
            return
        path = (given.with_stem(f"{given.stem}.{who}") if who else given).resolve()
        if (text := json.dumps(stats.as_json(), indent=1) + "\n") != written.get(path) or not path.exists():
            (unfinished := path.with_name(f".{path.name}.{pid}.partial")).write_text(text, encoding="utf-8")
            unfinished.replace(path)
            for earlier in written.keys() - {path}:  # the program has set RANK since
                earlier.unlink(missing_ok=True)
            written.clear()
            written[path] = text

    def finish() -> None:
        autosave.stop()
        if (who := name()) is not None:
            say(f"gemmsmith{f' ({who})' * bool(who)}: {stats}")
            if not streams:
                save()
            elif order["stats"]:
                with given.open("a", encoding="utf-8") as stream:
                    stream.write(json.dumps(stats.as_json(), indent=1) + "\n")

    autosave, streams = Autosave(save, resumes=True), is_stream(given)
    with autosave.in_use(), at_exit(finish):
        if not streams:
            autosave.start()
            autosave.flush()  # so that an earlier run's file cannot pass for this one's
        yield
