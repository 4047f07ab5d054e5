"""Charts of estimates, drawn by matplotlib as inline SVG that takes its colours from the page."""

import io
import re
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from reports.acceptance import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A line differs from the others in its marker or its dashes, and not only in colour.
MARKERS = {"o": "○", "s": "■", "^": "▲", "D": "◆", "v": "▼", "X": "✖"}
DASHES = ("solid", "dashed", "dotted")
MOST_TICKS, LONGEST_LABEL = 9, 14

# matplotlib is given a stand-in for each of the page's colours.
_NAMES = ("dim", "line", "page", *(f"ink{k}" for k in range(len(MARKERS))))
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
class Line:
    label: str
    points: list[tuple[float, Estimate]]
    ink: int = 0  # picks the colour and the marker
    dash: int = 0

    @property
    def marker(self) -> str:
        return list(MARKERS)[self.ink % len(MARKERS)]

    @property
    def key(self) -> tuple[str, str, str]:
        """What a legend needs: the name of the colour, the marker's sign, and the dashes."""
        return f"ink{self.ink % len(MARKERS)}", MARKERS[self.marker], DASHES[self.dash]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: list[Line]
    emulated: bool
    ticks: dict[float, str] | None = None
    joined: bool = True  # False for categories, with nothing between them
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    diagonal: bool = False
    note: str = ""

    def svg(self) -> Markup:
        # Imported late, since it takes a second and many reports have no such chart.
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser sets the text.
            figure = Figure(figsize=(3.9, 2.4))
            self._draw(figure.add_axes((0.11, 0.18, 0.86, 0.74)))
            if self.emulated:
                figure.text(0.97, 0.945, "emulated", ha="right", style="italic")
            figure.savefig(drawn := io.StringIO(), format="svg", transparent=True)
        return _inline(drawn.getvalue(), self.title)

    def _draw(self, axes: "Axes") -> None:
        if self.diagonal:
            axes.plot([0, 1], [0, 1], color=_COLOURS["dim"], linewidth=0.7, linestyle="dotted")
        for k, line in enumerate(self.lines):
            aside = (k - (len(self.lines) - 1) / 2) * min(0.14, 0.7 / len(self.lines))
            self._draw_line(axes, line, 0 if self.joined else aside)
        if self.log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
        if self.ticks:
            shown = list(self.ticks)[:: -(-len(self.ticks) // MOST_TICKS)]
            room = min(LONGEST_LABEL, 48 // len(shown))
            axes.set_xticks(shown, [_label(self.ticks[x], room) for x in shown])
            if not self.joined:
                axes.set_xlim(-0.5, len(self.ticks) - 0.5)
        if self.y_range:
            axes.set_ylim(*self.y_range)
        axes.locator_params(axis="y", nbins=5)
        axes.set_xlabel(_label(self.x_label, 48))

    def _draw_line(self, axes: "Axes", line: Line, aside: float) -> None:
        colour = _COLOURS[line.key[0]]
        x = [at + aside for at, _ in line.points]
        y = [estimate.value for _, estimate in line.points]
        low = [e.value if e.low is None else e.low for _, e in line.points]
        high = [e.value if e.high is None else e.high for _, e in line.points]
        if self.joined and len(x) > 1:
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        else:
            axes.vlines(x, low, high, color=colour, linewidth=1.2)
        # The first line's markers are larger and hollow, so that an equal line leaves it in sight.
        axes.plot(
            x, y, color=colour, marker=line.marker, markersize=4 if line.ink else 7,
            markerfacecolor=colour if line.ink else _COLOURS["page"], linestyle=DASHES[line.dash],
            linewidth=1.3 if self.joined else 0.6,
        )  # fmt: skip


def _label(text: str, room: int) -> str:
    text = "".join(c if c.isprintable() else "?" for c in text)
    return text if len(text) <= room else f"…{text[1 - room :]}"


def _inline(svg: str, title: str) -> Markup:
    """matplotlib has escaped the text. Its prologue, style sheet and group names must go."""
    box = re.findall(r'viewBox="(.*?)"', svg)[0]
    body = svg[svg.index("</defs>") + len("</defs>") :]
    body = re.sub(r'<g id="\w+\.?\w*"', "<g", body)
    body = re.sub(r">\s+<", "><", re.sub(r"font-family: [^;\"]*;? ?", "", body))
    for name, colour in _COLOURS.items():
        body = body.replace(f": {colour}", f": var(--{name})")
    return Markup('<svg viewBox="{}" role="img" aria-label="{}">').format(box, title) + Markup(body)
