"""One figure per measure: a panel per parameter, a line per estimator, and the grid's first key along the x axis."""

import io
import itertools
import textwrap
from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np

from jaxprob.experiments.report import is_pooled, select
from jaxprob.experiments.study import Study
from jaxprob.extras import require
from jaxprob.plots.canvas import COLOURS, GUIDE, STYLE, is_geometric
from jaxprob.results.fit import normal_quantile

_NAMES = {"estimate": "Estimate", "bias": "Bias", "variance": "Variance", "rmse": "RMSE", "coverage": "Coverage"}
_MARKERS = "os^Dv"
_MOST_PANELS, _MOST_TICKS = 24, 8
_STYLE = STYLE | {"text.parse_math": False}  # names are the user's, and may hold a $


def draw(study: Study, table: Any) -> Iterator[tuple[str, bytes]]:
    """Each measure that the table has, with its PNG."""
    for measure in (name for name in _NAMES if name in table):
        rows = select(table)
        if measure == "estimate" or rows[measure].isna().all():  # pooled rows lack some measures
            rows = table[~is_pooled(table)]
        rows = rows[np.isfinite(rows[measure])]
        if len(rows):
            with require("matplotlib").rc_context(_STYLE):
                image = io.BytesIO()
                _figure(study, rows, measure, table["estimator"].unique().tolist()).savefig(image, dpi=120)
            yield measure, image.getvalue()


def _figure(study: Study, rows: Any, measure: str, estimators: list[str]) -> Any:
    across, *others = list(rows.columns[: len(study.grid)]) or ["estimator"]
    panels = list(rows.groupby([*others, "parameter"], sort=False))
    count = min(len(panels), _MOST_PANELS)
    per_point = rows["parameter"].nunique()
    width = min(count, per_point) if others and 1 < per_point <= 4 else ceil(count / ceil(count / 4))
    height = ceil(count / width)
    size = max(3.3 * width, 6.4), 2.6 * height + 1.7
    figure = require("matplotlib.figure").Figure(size, layout="constrained")
    handles = {}
    for i, ((*point, parameter), panel) in enumerate(panels[:count]):
        axes = figure.add_subplot(height, width, i + 1)
        axes.set_title(", ".join([parameter, *(f"{k} = {v}" for k, v in zip(others, point, strict=True))]))
        axes.set(xlabel=across if i + width >= count else None, ylabel=None if i % width else _NAMES[measure])
        positions = _lay_out_x(axes, rows[across].unique().tolist())
        for (k, name), colour in zip(enumerate(estimators), itertools.cycle(COLOURS)):
            line = panel[panel["estimator"] == name]
            if len(line):
                x = line[across].map(positions).to_numpy(float)
                style = {"color": colour, "marker": _MARKERS[k % len(_MARKERS)]}
                shift = 3 * (k - (len(estimators) - 1) / 2) * (across != "estimator")
                handles[name] = _line(axes, x, line, measure, study.level, style, shift)
        _lay_out_y(axes, panel[measure], measure, study.level)
    bands = f"{100 * study.level:g}% Wald intervals" if measure == "estimate" else "2 Monte Carlo standard errors"
    caption = f"Bars: {bands}." + f" The first {count} of {len(panels)} panels." * (count < len(panels))
    figure.suptitle(textwrap.fill(study.title, int(10 * size[0])))
    legend = {"loc": "outside lower center", "ncols": min(len(handles), width + 2), "frameon": False}
    figure.legend(handles.values(), handles, title=caption, title_fontsize="small", **legend)
    return figure


def _line(axes: Any, x: np.ndarray, line: Any, measure: str, level: float, style: dict[str, str], shift: float) -> Any:
    """`shift` moves the line sideways by some points, so that estimators that agree do not hide each other."""
    half = normal_quantile(level) * line["stderr"] if measure == "estimate" else 2 * line[f"{measure}_mcse"]
    order = np.argsort(x)
    x, y, half = x[order], line[measure].to_numpy()[order], np.nan_to_num(half.to_numpy()[order], posinf=0)
    moved = require("matplotlib.transforms").offset_copy(axes.transData, axes.figure, shift, units="points")
    bars = axes.plot([x, x], [y - half, y + half], color=style["color"], alpha=0.45, linewidth=1.5)
    drawn = axes.plot(x, y, markersize=4, linewidth=1.5, **style)[0]
    for artist in (*bars, drawn):
        artist.set_transform(moved)
    return drawn


def _lay_out_x(axes: Any, values: list[Any]) -> dict[Any, float]:
    """Set the scale and the ticks, and return where each of the grid's values lies."""
    if not all(type(value) in (int, float) and np.isfinite(value) for value in values):
        axes.set_xticks(range(len(values)), [textwrap.fill(str(value), 16) for value in values])
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: i for i, value in enumerate(values)}
    ordered = sorted(values)
    if is_geometric(ordered):
        axes.set_xscale("log")
    ticks = ordered[:: ceil(len(ordered) / _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    return {value: value for value in values}


def _lay_out_y(axes: Any, values: Any, measure: str, level: float) -> None:
    if measure not in ("variance", "rmse"):
        axes.axhline(level if measure == "coverage" else 0, **GUIDE)
    elif values.min() > 0 and values.max() > 10 * values.min():
        ticker = require("matplotlib.ticker")
        axes.set_yscale("log")
        axes.set_ylim(values.min() / 1.4, values.max() * 1.4)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if values.max() < 1e3 * values.min() else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set_ylim(bottom=0)
