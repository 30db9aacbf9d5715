"""Where the build cache is, and whether it can be trusted, read and written. What it holds is loaded as code."""

import os
import stat
import tempfile
from pathlib import Path
from typing import NoReturn


def cache_root() -> Path:
    try:
        if chosen := os.environ.get("GEMMSMITH_CACHE"):
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gemmsmith"
    except RuntimeError:
        refuse("this user has no home folder to keep kernels in")


def refuse(cause: str, wanted: str = "a folder of your own") -> NoReturn:
    raise PermissionError(f"{cause}: set GEMMSMITH_CACHE to {wanted}") from None


def trusted(path: Path) -> None:
    """Only this user or root may be able to change it."""
    status, user = path.stat(), os.geteuid()
    strangers = stat.S_IWOTH | (0 if status.st_gid == status.st_uid == user else stat.S_IWGRP)  # not a user's own group
    if status.st_uid not in (user, 0) or status.st_mode & strangers:
        refuse(f"other users could plant code in {path}", "a folder that only you or root can write")


def is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def is_read_only(root: Path) -> bool:
    return not (os.access(root, os.W_OK) and root.stat().st_mode & stat.S_IWUSR)


def readable_cache() -> Path | None:
    """None if there is none yet."""
    if not os.path.isdir(root := cache_root()):  # noqa: PTH112 (Path.is_dir raises in a folder that is closed to us)
        return None
    trusted(root)
    if not os.access(root, os.X_OK):
        refuse(f"the cache {root} is not readable by this user", "one that `gemmsmith build` filled, or to your own")
    if is_noexec(root):
        refuse(f"the cache {root} is on a noexec mount, from which no kernel can be loaded", "a folder on another")
    return root


def writable_cache() -> Path:
    root = cache_root()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        cause = "it is read-only" if is_read_only(root) else None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else str(error.strerror).lower()
    readable_cache()
    if cause:
        refuse(f"kernels cannot be built into the cache {root} ({cause})", "a writable folder")
    return root
