"""Line charts, and drawing them into a picture without a screen."""

import base64
import io
import logging
import math
import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from fedscaffold import InvalidRequest
from fedscaffold._contract.checks import needs_extra, quoted
from fedscaffold._contract.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Points = Mapping[Any, float]
"""A value at each round, or at each place along another axis."""
Spans = Sequence[tuple[int, int]]
"""The first and last round of each."""

COLOURS = (
    *("#1f6fb4", "#e07b00", "#2a9348", "#c92f3b", "#8459b3"),
    *("#8c564b", "#d0569f", "#0f9aa8", "#8f8f17", "#55607a"),
)
_OVERALL_COLOUR, _UNNAMED_COLOUR, _UNDONE_COLOUR = "#17202a", "#c9ced6", "#fbe7b5"
# An axis needs room around its values, and that arithmetic overflows near the largest float.
_LARGEST_DRAWN = 1e100
_LABEL_WIDTH, _TITLE_WIDTH = 32, 44
# Names come from the sites, and neither "$" nor a user's TeX setting may turn them into formulas.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}

_log = logging.getLogger("fedscaffold")


@dataclass(frozen=True)
class Line:
    label: str
    role: Literal["main", "site", "unnamed"]
    colour: str
    dash: Literal["solid", "dash", "dot"]
    rounds: list[float]
    values: list[float]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Mapping[str, Points]
    logarithmic: bool = False
    """In a picture. A web page has only linear axes."""
    sites: Mapping[str, Points] = field(default_factory=dict)
    """Thin lines behind `lines`. Colours go by position, and those past the last are grey."""
    named_sites: int = len(COLOURS)
    """How many of `sites` get a colour and a place in the legend."""
    note: str = ""
    """How to read it. Only a web page has room for this."""
    undone: Spans = ()
    """The rounds that a rollback undid, which are shaded."""
    dotted: Collection[str] = ()
    """Those of `lines` that are dotted, in the colour of the line before them."""
    across: str = "round"
    counts: bool = False
    """Its values are whole numbers."""

    def drawable(self) -> tuple[str, list[Line]]:
        """The title and the lines, in units that an axis can hold, and without empty lines."""
        groups = (self.lines, self.sites)
        values = (value for group in groups for line in group.values() for value in line.values())
        largest = max(map(abs, filter(math.isfinite, values)), default=0)
        unit = 10.0 ** math.floor(math.log10(largest)) if largest > _LARGEST_DRAWN else 1
        lines = []

        def add(label: str, role: Any, colour: str, points: Points, dash: Any = "solid") -> None:
            if places := sorted(n for n, value in points.items() if math.isfinite(value)):
                scaled = [float(points[n]) / unit for n in places]
                rounds = [n if isinstance(n, float) else int(n) for n in places]
                lines.append(Line(label, role, colour, dash, rounds, scaled))

        index = -1
        for label, points in self.lines.items():
            index += label not in self.dotted
            colour = _OVERALL_COLOUR if self.sites else COLOURS[index % len(COLOURS)]
            dash = "dash" if index >= (1 if self.sites else len(COLOURS)) else "solid"
            add(label, "main", colour, points, "dot" if label in self.dotted else dash)
        for index, (label, points) in enumerate(self.sites.items()):
            if index < self.named_sites:
                add(label, "site", COLOURS[index], points)
            else:
                add(label, "unnamed", _UNNAMED_COLOUR, points)
        return self.title + (f", in units of {unit:.0e}" if unit > 1 else ""), lines


@contextmanager
def charts_saved_to(path: Path, title: str) -> Iterator[list[Chart]]:
    """Draws the charts that are added to the list. What can fail early does so on entry."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidRequest(f"{path}: a plot's name ends in .png, .svg or .pdf")
    with needs_extra("demo"):
        import matplotlib  # noqa: F401
    with replacing(path, keep="mode") as draft:
        charts: list[Chart] = []
        yield charts
        _save(charts, title, draft, path.suffix.lower().lstrip("."))


def picture_of(charts: Sequence[Chart], title: str) -> str:
    """An HTML image, for a notebook."""
    _save(charts, title, png := io.BytesIO(), "png")
    return f'<img alt="" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def _save(charts: Sequence[Chart], title: str, file: Path | IO[bytes], file_format: str) -> None:
    with needs_extra("demo"):
        import matplotlib
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        _figure(charts, title, file_format).savefig(file, dpi=110, format=file_format)


def _figure(charts: Sequence[Chart], title: str, file_format: str) -> "Figure":
    import matplotlib
    from matplotlib.figure import Figure

    drawables = [chart.drawable() for chart in charts]
    texts = [title, *(heading for heading, _ in drawables)]
    texts += [each.label for _, lines in drawables for each in lines if each.role != "unnamed"]
    matplotlib.rcParams["font.family"], undrawable = _fonts_for("".join(texts))
    if undrawable and file_format != "svg":  # whose viewer brings its own fonts
        _log.warning(
            "no installed font has the characters %s, so they are drawn as boxes; install one "
            "that does, such as Noto, or write an .svg",
            quoted("".join(sorted(undrawable))),
        )
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = math.ceil(len(charts) / columns)
    width = 6.2 if any(len(lines) > 3 for _, lines in drawables) else 4.6
    figure = Figure(figsize=(width * columns, 3.2 * rows + 0.3), layout="constrained")
    figure.suptitle(_wrapped(title, _TITLE_WIDTH * columns))
    for index, (chart, drawable) in enumerate(zip(charts, drawables, strict=True), 1):
        _draw(chart, *drawable, figure.add_subplot(rows, columns, index))
    return figure


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The default font and the installed ones that fill its gaps, and what none of them has."""
    from matplotlib import font_manager

    def lacking(path: str, characters: set[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {each for each in characters if not font.get_char_index(ord(each))}

    families = ["sans-serif"]
    default = font_manager.findfont(font_manager.FontProperties(family=families))
    missing = lacking(default, {each for each in text if each.isprintable()})
    # Matplotlib's own list is a cache, which lacks a font that was installed after our warning.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(OSError, RuntimeError):  # a font that FreeType cannot draw from
            if missing and (rest := lacking(path, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing = rest
    return families, missing


def _draw(chart: Chart, title: str, lines: Sequence[Line], axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator, NullFormatter

    named: list[tuple[Any, str]] = []
    for line in lines:
        width, layer = {"main": (1.8, 4), "site": (1.1, 3), "unnamed": (0.8, 2)}[line.role]
        (drawn,) = axes.plot(line.rounds, line.values, color=line.colour, linewidth=width)
        drawn.set(marker="." if len(line.rounds) < 30 else "", zorder=layer)
        drawn.set(linestyle={"solid": "-", "dash": "--", "dot": ":"}[line.dash])
        if line.role != "unnamed":
            named.append((drawn, line.label))
    shades = [axes.axvspan(a - 0.5, b + 0.5, color=_UNDONE_COLOUR) for a, b in chart.undone]
    named += [(shade, "undone by a rollback") for shade in shades[:1]]
    if chart.logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(title=_wrapped(title, _TITLE_WIDTH), xlabel=chart.across)
    if chart.counts:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(named) > 3 else {}
    # The labels go in afterwards, because `legend` drops one that starts with an underscore.
    legend = axes.legend([each for each, _ in named], ["?"] * len(named), fontsize="small", **place)
    for text, (_, label) in zip(legend.get_texts(), named, strict=True):
        text.set_text(_wrapped(label, _LABEL_WIDTH))


def _wrapped(text: str, width: int) -> str:
    """A name may have hundreds of characters, which would leave no room for the chart."""
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
