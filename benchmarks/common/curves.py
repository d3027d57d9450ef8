"""The README's chart of return against wall-clock time."""

import io

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from paceline.runs.report.chart import Band, draw_bands, style_axes

NAMES = {"paceline": "Paceline", "sb3": "Stable-Baselines3", "sbx": "SBX"}

Curve = list[tuple[float, float]]  # Seconds since the process started, and training return.


def return_by_time(env_id: str, runs: dict[str, list[Curve]]) -> str:
    """An SVG file. It has a white background, so that it reads on a dark page too."""
    figure = Figure(figsize=(7.1, 2.9), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds since the command began")
    axes.set_title(f"{env_id}: mean return of the last 100 training episodes", loc="left")
    style_axes(axes)
    draw_bands(axes, [Band.of(_on_one_clock(curves)) for curves in runs.values()])
    axes.legend(axes.lines, [NAMES[name] for name in runs], loc="lower right", frameon=False)
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": env_id}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _on_one_clock(curves: list[Curve]) -> list[np.ndarray]:
    """Seeds start and finish at different times. Each keeps its first and last return outside its
    own time, or the mean would jump whenever one joined or left."""
    arrays = [np.array(curve).T for curve in curves]
    seconds = np.linspace(min(a[0, 0] for a in arrays), max(a[0, -1] for a in arrays), 100)
    return [np.array([seconds, np.interp(seconds, *a), np.ones_like(seconds)]) for a in arrays]
