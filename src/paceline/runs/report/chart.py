"""Line charts with bands, as SVG."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray

from paceline.runs.report.settings import Band

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 30, 38


def colour(index: int) -> str:
    """Beyond the palette, hues go round by the golden angle, so that none comes twice."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    return f"hsl({index * 137.5 % 360:.0f} 60% 40%)"


def chart(title: str, x_label: str, bands: Sequence[Band | None], width: int, height: int) -> str:
    """Band `i` is drawn in `colour(i)`. At least one must be there."""
    drawn = {index: band for index, band in enumerate(bands) if band}
    x_end = max(band.x[-1] for band in drawn.values()) or 1
    x_ticks = [tick for tick in _ticks(0, x_end) if tick <= x_end * 1.02]
    y_ticks = _ticks(
        min(band.low.min() for band in drawn.values()),
        max(band.high.max() for band in drawn.values()),
    )
    y_labels = [_brief(tick) for tick in y_ticks]
    left = max(_LEFT, 10 + 7 * max(map(len, y_labels)))

    def across(x: float) -> str:
        return f"{left + (width - left - _RIGHT) * x / max(x_end, x_ticks[-1]):.1f}"

    def down(y: float) -> str:
        share = (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])
        return f"{_TOP + (height - _TOP - _BOTTOM) * share:.1f}"

    def points(xs: NDArray[np.float64], ys: NDArray[np.float64]) -> str:
        return " ".join(f"{across(x)},{down(y)}" for x, y in zip(xs, ys, strict=True))

    parts = [f'<text x="{left}" y="16" font-size="14" font-weight="600">{escape(title)}</text>']
    for tick, text in zip(y_ticks, y_labels, strict=True):
        y = down(tick)
        parts.append(f'<path d="M{left} {y}H{width - _RIGHT}" stroke="#888" opacity=".25"/>')
        parts.append(f'<text x="{left - 6}" y="{y}" dy="4" text-anchor="end">{text}</text>')
    labels = [(across(tick), height - _BOTTOM + 16, _brief(tick)) for tick in x_ticks]
    for x, row, text in [*labels, (across(x_end / 2), height - 5, escape(x_label))]:
        parts.append(f'<text x="{x}" y="{row}" text-anchor="middle">{text}</text>')
    pieces = [(index, piece) for index, band in drawn.items() for piece in band.pieces()]
    for index, band in pieces:
        outline = f"{points(band.x, band.high)} {points(band.x[::-1], band.low[::-1])}"
        line = points(band.x, band.mean)
        parts.append(f'<polygon points="{outline}" fill="{colour(index)}" opacity=".18"/>')
        parts.append(  # the last point is repeated, so that a single one shows as a dot
            f'<polyline points="{line} {line.split()[-1]}" fill="none" stroke="{colour(index)}" '
            'stroke-width="2" stroke-linecap="round" stroke-linejoin="round"/>'
        )
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}" '
        f'font-size="11" fill="currentColor">{"".join(parts)}</svg>'
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, about five, that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        low, high = low - max(1, abs(low) / 10), high + max(1, abs(high) / 10)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * n for n in (1, 2, 5, 10, 20) if power * n * 5 >= high - low)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _brief(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.10g}{suffix}"
    return f"{number:.10g}"
