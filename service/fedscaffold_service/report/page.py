"""A web page of sections and charts, which is saved as one file or shown live."""

import functools
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from fedscaffold import InvalidRequest
from fedscaffold._contract.checks import needs_extra
from fedscaffold._contract.files import replacing
from fedscaffold_service.report import amounts, words
from fedscaffold_service.report.charts import Chart, Line, Points, Spans

if TYPE_CHECKING:
    from jinja2 import Environment
Curves = Mapping[str, Mapping[str, Points]]
"""For each metric, each setting's value at each round."""
Table = tuple[str, Sequence[str], Iterable[Sequence[object]]]
"""A heading, the columns and the rows."""


@dataclass(frozen=True)
class Drawing:
    """What the browser needs to draw a chart, beyond its caption and legend."""

    lines: list[Line]
    undone: Spans
    across: str
    counts: bool


@dataclass
class Page:
    title: str
    sections: dict[str, str] = field(default_factory=dict)
    """HTML by its element's id. A live page replaces only the sections that changed."""
    drawings: dict[str, Drawing] = field(default_factory=dict)
    incomplete: bool = False
    """More is ready to be read, so a live page asks again at once."""

    def add(self, section: str, **values: Any) -> None:
        """Fills in the template of that name."""
        self.sections[section] = render(f"sections/{section}.html", **values)

    def add_charts(self, section: str, heading: str, charts: list[Chart], intro: str = "") -> None:
        figures: list[dict[str, Any]] = []
        for chart in charts:
            title, lines = chart.drawable()
            if lines:
                key = f"{section}-{len(figures)}"
                self.drawings[key] = Drawing(lines, chart.undone, chart.across, chart.counts)
                figures.append({"key": key, "title": title, "chart": chart, "lines": lines})
        if figures:
            values = {"heading": heading, "intro": intro, "figures": figures}
            self.sections[section] = render("sections/charts.html", **values)


@contextmanager
def page_saved_to(path: Path) -> Iterator[Callable[[Page], object]]:
    """Gives the function that writes the page. What can fail early does so on entry."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InvalidRequest(f"{path}: a report's name ends in .html")
    _environment()
    inline = scripts()
    hashes = (b64encode(sha256(text.encode()).digest()).decode() for text in inline.values())
    policy = content_policy(" ".join(f"'sha256-{each}'" for each in hashes))

    def document(page: Page) -> str:
        drawings, now = to_builtins(page.drawings), datetime.now(UTC).timestamp()
        values = {"drawings": drawings, "scripts": inline, "policy": policy, "now": now}
        return render("saved.html", page=page, **values)

    with replacing(path, keep="mode") as draft:
        yield lambda page: draft.write_bytes(document(page).encode())


def content_policy(script_sources: str) -> str:
    """Has the browser refuse any other script, and anything from another host."""
    return (
        f"default-src 'none'; script-src {script_sources}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'"
    )


@functools.cache
def scripts() -> Mapping[str, str]:
    with needs_extra("dashboard"):
        plotly = files("plotly") / "package_data" / "plotly.min.js"
    return {"plotly.js": plotly.read_text("utf-8"), "charts.js": own_script("charts.js")}


def own_script(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> "Environment":
    with needs_extra("dashboard"):
        import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": amounts.cell,
        "counted": amounts.counted,
        "bytes": amounts.byte_size,
        "duration": amounts.duration,
        "number": amounts.number,
        "utc": lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
    }
    environment.globals["words"] = words
    return environment


def comparison_page(
    title: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    curves: Curves,
    notes: Sequence[str] = (),
    tables: Sequence[Table] = (),
) -> Page:
    """Settings side by side: a table, one chart for each metric, and any further `tables`."""
    page = Page(title)
    page.add("comparison", title=title, notes=notes, tables=[("", columns, rows)])
    # A setting keeps its position, and so its colour, in a chart that lacks some of the others.
    settings = dict.fromkeys(name for lines in curves.values() for name in lines)
    charts = [
        Chart(metric, {name: lines.get(name, {}) for name in settings})
        for metric, lines in curves.items()
    ]
    page.add_charts("curves", "Round by round", charts)
    if tables:
        page.sections["details"] = render(
            "sections/comparison.html", title="", notes=(), tables=tables
        )
    return page
