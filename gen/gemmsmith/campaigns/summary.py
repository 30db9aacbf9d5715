"""The end of a campaign: a table on the console, and the same as a page."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from gemmsmith.campaigns.campaign import JobSummary
from gemmsmith.codegen.render import render
from gemmsmith.errors import InputError
from gemmsmith.reports.console import plain_console, plain_table
from gemmsmith.reports.figures import duration

HEADINGS = ("product", "calls", "before", "after", "speed-up", "outcome", "stays with torch")
MOST_ROWS = 40  # on the console
MARK = '<meta name="generator" content="gemmsmith">'


def figures(before_us: float | None, after_us: float | None) -> tuple[str, str, str]:
    if not before_us or not after_us:
        return "", "", ""
    return duration(before_us), duration(after_us), f"{before_us / after_us:.2f}x"


def page_for(sources: list[Path], out: Path) -> Path:
    page = out / f"{sources[0].stem}{f'+{len(sources) - 1}' * (len(sources) > 1)}.html"
    if page.exists() and not (page.is_file() and MARK.encode() in page.read_bytes()):
        raise InputError(f"{page} exists and gemmsmith did not make it: choose another --out")
    return page


@dataclass(frozen=True)
class Summary:
    source: str  # the files' names
    device: str
    recorded: bool  # from a workload, and not from a table
    lines: list[JobSummary]
    notes: list[str] = field(default_factory=list)  # on how the files were read

    @property
    def totals_us(self) -> tuple[float, float]:
        lines = [line for line in self.lines if line.recorded or not self.recorded]  # a row is no part of a recording
        return sum(line.before_us or 0 for line in lines), sum(line.after_us or 0 for line in lines)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return [
            (line.product, str(line.calls), *figures(line.before_us, line.after_us), line.outcome, with_torch)
            for line in self.lines
            for with_torch in ["" if line.is_ruled_out else line.with_torch]  # its outcome gives the cause
        ]

    @property
    def warnings(self) -> list[str]:
        return [f"{line.folder}: {warning}" for line in self.lines for warning in line.warnings]

    @property
    def verdict(self) -> str:
        before, after, ratio = figures(*self.totals_us)
        if not ratio:
            return "Nothing was measured."
        if self.recorded and self.totals_us[0] == self.totals_us[1]:
            return f"The recorded calls took {before}, and all stay with torch."
        if self.recorded:
            return f"The recorded calls took {before}. On the winners they should take {after}: {ratio}."
        return f"In a loop, a forward call of each row takes torch {before}, and the faster side {after}: {ratio}."

    def write(self, page: Path) -> None:
        page.parent.mkdir(parents=True, exist_ok=True)
        text = render("report/workload.html.j2", summary=self, headings=HEADINGS)
        page.write_text(text, encoding="utf-8", errors="replace")

    def show(self, page: Path) -> None:
        table = plain_table(*HEADINGS, figures=slice(1, 5), collapse_padding=False)
        table.title = f"{self.source} on {self.device}"
        for column in table.columns[1:5]:
            column.no_wrap = True
        for place, (line, row) in enumerate(zip(self.lines, self.rows, strict=True)):
            if place < MOST_ROWS or line.failed or (line.is_ruled_out and not line.recorded):
                table.add_row(*row)
        if rest := len(self.lines) - table.row_count:
            table.add_row(f"and {rest} more in the report")
        console = plain_console()
        console.print(table)
        for warning in self.warnings[:MOST_ROWS]:
            console.print(f"warning: {warning}", style="yellow", soft_wrap=True)
        console.print(self.verdict, soft_wrap=True)
        if any(line.folder for line in self.lines):
            console.print(f"Use it: with gemmsmith.use({str(page.parent)!r}, any_shape=True):", soft_wrap=True)
        console.print(f"Report: {page}", soft_wrap=True)

    def as_json(self, page: Path) -> dict[str, object]:
        return {**asdict(self), "before_us": self.totals_us[0], "after_us": self.totals_us[1], "report": str(page)}
