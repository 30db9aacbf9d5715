"""report.html: one offline page, made from the folder alone."""

from pathlib import Path

from gemmsmith.artifact.manifest import REPORT
from gemmsmith.reports.views import view_of

MARK = b'<p class="eyebrow">gemmsmith report'  # near the top of every page


def render_report(folder: Path) -> bytes:
    return view_of(folder).page(folder)


def holds_other_work(path: Path) -> bool:
    """Whether writing a page there would destroy anything but an earlier page."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        top = file.read(1 << 16)
    return bool(top) and not (top.startswith(b"<!doctype html>") and MARK in top)


def write_report(folder: Path) -> Path:
    page, path = render_report(folder), folder / REPORT
    path.unlink(missing_ok=True)  # in someone else's folder, it could be a link to anywhere
    path.write_bytes(page)
    return path
