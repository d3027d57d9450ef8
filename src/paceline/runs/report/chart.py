"""Learning curves as SVG charts. Matplotlib is imported only when one is drawn."""

import colorsys
import io
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from paceline.runs.report.settings import Band

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
# Text stays text, which the page can style. A fixed salt gives the same file for the same runs.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "paceline", "font.size": 11}


def colour(index: int) -> str:
    """The colour of a setting. Beyond the palette, hues advance by the golden angle."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    rgb = colorsys.hls_to_rgb(index * 137.5 / 360 % 1, 0.4, 0.6)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def chart(title: str, x_label: str, bands: Sequence[Band | None], width: int, height: int) -> str:
    """An HTML figure of the bands, `width` by `height` pixels before the page scales it.

    The title is set in HTML because it may be a user's column name. Matplotlib would read `$` as
    mathematics, and warn about letters that its font lacks.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    svg = io.StringIO()
    with style.context(["default", _SVG_STYLE]):
        figure = Figure(figsize=(width / 72, height / 72), layout="constrained")
        draw_bands(figure.add_subplot(xlabel=x_label), bands)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    drawing, title = svg.getvalue().partition("<svg")[2], escape(title)
    return (
        f"<figure><figcaption>{title}</figcaption>"
        f'<svg role="img" aria-label="{title}"{drawing}</figure>'
    )


def draw_bands(axes: "Axes", bands: Sequence[Band | None]) -> None:
    """Draw `bands[i]` in `colour(i)`: its mean as a line, and its range as a shaded area."""
    for index, band in enumerate(bands):
        if band:
            axes.fill_between(band.x, band.low, band.high, facecolor=colour(index), alpha=0.18)
            # The dots at both ends make a curve of a single point visible.
            axes.plot(band.x, band.mean, ".-", color=colour(index), lw=2, ms=4, markevery=[0, -1])
    axes.set(xlim=(0, None), frame_on=False, axisbelow=True)
    axes.grid(axis="y", color="#888", alpha=0.25)
    axes.tick_params(length=0, pad=6)
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda tick, _: _abbreviate(tick))


def _abbreviate(number: float) -> str:
    """Write 2500 as 2.5k. Matplotlib's EngFormatter would also write 0.5 as 500m."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.10g}{suffix}"
    return f"{round(number, 14):z.10g}"  # the tick at 0 may be off by a rounding error
