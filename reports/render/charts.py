"""Charts drawn by matplotlib as inline SVG that takes its colours from the page."""

import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from reports.formats.acceptance import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Lines differ in marker or dashes too, so that a reader need not tell colours apart.
MARKERS = dict(zip("○■▲◆▼✖★◀▶✚⬟⬢", "os^DvX*<>Pph", strict=True))  # with matplotlib's codes
INKS = 6  # the page's colours for lines
DASHES = ("solid", "dashed", "dotted")
MAX_TICKS, MAX_ROWS, LONGEST_LABEL = 9, 60, 14

# matplotlib draws with placeholder colours, which `_inline` replaces with the page's CSS variables.
_NAMES = ("dim", "line", *(f"ink{k}" for k in range(INKS)))
_COLOURS = {name: f"#0000{k:02x}" for k, name in enumerate(_NAMES, start=1)}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _COLOURS["line"]),
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["dim"]
    ),
}


@dataclass(frozen=True)
class ChartLine:
    """One entry of a legend, with its style. A DotChart keeps the points elsewhere."""

    label: str
    colour: int = 0  # also picks the marker
    dash: int = 0
    points: Sequence[tuple[float, Estimate]] = ()

    @property
    def look(self) -> tuple[str, str, str]:
        """For the HTML legend: the colour's CSS variable, the marker's character, the dashes."""
        marker = list(MARKERS)[self.colour % len(MARKERS)]
        return f"ink{self.colour % INKS}", marker, DASHES[self.dash]

    def style(self) -> dict[str, Any]:
        # The first line's markers are large and hollow, so that an equal line does not hide them.
        variable, character, dashes = self.look
        return {
            "color": _COLOURS[variable],
            "marker": MARKERS[character],
            "markersize": 4 if self.colour else 7,
            "markerfacecolor": _COLOURS[variable] if self.colour else "none",
            "linestyle": dashes,
        }


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    lines: list[ChartLine]
    emulated: bool
    note: str = ""
    ticks: dict[float, str] | None = None
    joined: bool = True  # False if the x values are categories
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    diagonal: bool = False  # whether to draw the line y = x

    def svg(self) -> Markup:
        return _svg(self, (3.9, 2.4), left=0.45)

    def draw(self, axes: "Axes") -> None:
        if self.diagonal:
            x = [at for line in self.lines for at, _ in line.points]
            ends = [max(min(x) - 0.03, 0), min(max(x) + 0.03, 1)]
            axes.plot(ends, ends, color=_COLOURS["dim"], linewidth=1, linestyle="dotted")
            axes.locator_params(axis="x", nbins=5)
        for k, line in enumerate(self.lines):
            nudge = (k - (len(self.lines) - 1) / 2) * min(0.14, 0.7 / len(self.lines))
            self._draw_line(axes, line, 0 if self.joined else nudge)
        if self.log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
        if self.ticks:
            shown = list(self.ticks)[:: -(-len(self.ticks) // MAX_TICKS)]
            width = min(LONGEST_LABEL, 48 // len(shown))
            axes.set_xticks(shown, [_label(self.ticks[x], width) for x in shown])
            if not self.joined:
                axes.set_xlim(-0.5, len(self.ticks) - 0.5)
        if self.y_range:
            axes.set_ylim(*self.y_range)
        axes.locator_params(axis="y", nbins=6)
        axes.set_xlabel(_label(self.x_label, 48))

    def _draw_line(self, axes: "Axes", line: ChartLine, nudge: float) -> None:
        style = line.style()
        x = [at + nudge for at, _ in line.points]
        y = [estimate.value for _, estimate in line.points]
        low = [e.value if e.low is None else e.low for _, e in line.points]
        high = [e.value if e.high is None else e.high for _, e in line.points]
        if self.joined and len(x) > 1:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
        else:
            axes.vlines(x, low, high, color=style["color"], linewidth=1.2)
        axes.plot(x, y, linewidth=1.3 if self.joined else 0.6, **style)


@dataclass(frozen=True)
class DotChart:
    """Ratios whose ideal is 1, with a row of dots for each operation."""

    title: str
    x_label: str
    dots: dict[str, dict[str, list[float]]]  # by legend entry and by row
    emulated: bool
    log_x: bool = False
    note: str = "A mark for each case."

    @property
    def lines(self) -> list[ChartLine]:
        """An entry with no dots only keeps its mark, which is then the same in every chart."""
        return [ChartLine(x, k) for k, x in enumerate(self.dots, start=1) if self.dots[x]]

    @property
    def rows(self) -> list[str]:
        return sorted({row for rows in self.dots.values() for row in rows})[:MAX_ROWS]

    def svg(self) -> Markup:
        return _svg(self, (5.8, 0.7 + 0.2 * max(len(self.rows), 2)), left=1.9)

    def draw(self, axes: "Axes") -> None:
        rows = self.rows
        for k, line in enumerate(self.lines):
            nudge = (k - (len(self.lines) - 1) / 2) * 0.5 / len(self.lines)
            marks = {
                (float(f"{x:.2e}"), y + nudge)
                for y, row in enumerate(rows)
                for x in _thin_out(self.dots[line.label].get(row, []))
            }
            xs, ys = [x for x, _ in marks], [y for _, y in marks]
            axes.plot(xs, ys, linewidth=0, clip_on=False, **line.style())
        axes.axvline(1, color=_COLOURS["dim"], linewidth=0.8)
        axes.set_yticks(range(len(rows)), [_label(row, 26) for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        if self.log_x:
            axes.set_xscale("log", base=2)
            axes.locator_params("x", numticks=MAX_TICKS - 1)
            least = min(x for rows in self.dots.values() for row in rows.values() for x in row)
            axes.set_xlim(0.95 * min(least, 1), max(axes.get_xlim()[1], 2.1))
        else:
            axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter("{x:g}×" if self.log_x else "{x:.0%}")
        axes.set_xlabel(self.x_label)


def _thin_out(values: list[float]) -> list[float]:
    """Keep about a dozen values, including the smallest and the largest."""
    ordered = sorted(values)
    return ordered[:: len(ordered) // 12 + 1] + ordered[-1:]


def _svg(chart: LineChart | DotChart, inches: tuple[float, float], left: float) -> Markup:
    # Imported late, since it takes a second and many reports have no such chart.
    from matplotlib import style
    from matplotlib.figure import Figure

    width, height = inches
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text.
        figure = Figure(figsize=inches)
        figure.subplots_adjust(left / width, 0.44 / height, 1 - 0.2 / width, 1 - 0.2 / height)
        chart.draw(figure.add_subplot())
        if chart.emulated:
            figure.text(1 - 0.2 / width, 1 - 0.13 / height, "emulated", ha="right", style="italic")
        figure.savefig(drawn := io.StringIO(), format="svg", transparent=True)
    return _inline(drawn.getvalue(), chart.title)


def _label(text: str, width: int) -> str:
    text = "".join(c if c.isprintable() else "?" for c in text)
    return text if len(text) <= width else f"…{text[1 - width :]}"


def _inline(svg: str, title: str) -> Markup:
    """Strip the prologue, style sheet and group ids. matplotlib has already escaped the text."""
    box = re.findall(r'viewBox="(.*?)"', svg)[0]
    body = svg[svg.index("</defs>") + len("</defs>") :]
    body = re.sub(r'<g id="\w+\.?\w*"', "<g", body)
    body = re.sub(r">\s+<", "><", re.sub(r"font-family: [^;\"]*;? ?", "", body))
    for name, colour in _COLOURS.items():
        body = body.replace(f": {colour}", f": var(--{name})")
    return Markup('<svg viewBox="{}" role="img" aria-label="{}">').format(box, title) + Markup(body)
