"""Estimates, with their intervals."""

from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.plots.canvas import COLOURS, GUIDE, add_legend, name_axes, open_axes, shorten
from jaxprob.plots.selection import Names, choose, flatten, listed, maximised, require_result

_MOST_LABELS = 40


def estimates(fit: Any, names: Names = None, *, level: float = 0.95, method: str | None = None, ax: Any = None) -> Any:
    """A row for each element, with its estimate and its interval from `fit.confint(level, method)`.

    `fit` is one fit, or a bootstrap. Held and integrated parameters are left out unless they are in `names`. A flagged
    estimate is a hollow orange mark, and an arrow at the edge stands for a value or an end that runs off the axis.
    """
    require_result(fit, "elements", "a fit or a bootstrap")
    single = getattr(fit, "original", fit)
    if np.ndim(single.status):
        raise InputError("This plot takes one fit, such as fits[0]. For a batch, use jp.plots.sampling_distribution.")
    method = method or ("wald" if single is fit else "percentile")
    at = choose(fit.structure, names, maximised(single))
    if single is not fit and method == "wald":
        raise InputError('A bootstrap has "percentile" and "bca" intervals. For "wald", plot its .original.')
    ends = flatten(fit.confint(level, method, None if names is None else listed(names)))
    ends, flags = ends.reshape(-1, 2)[at if names is None else slice(None)], flatten(single.flags)[at]

    labelled = (
        np.linspace(0, len(at) - 1, len(at) if len(at) <= _MOST_LABELS else _MOST_LABELS // 2).round().astype(int)
    )
    ax = open_axes(ax, height=1.1 + 0.22 * len(labelled))
    _draw_rows(ax, single.elements.values[at], ends, flags)
    remarks = [f" ({flag})" if flag and len(labelled) == len(at) else "" for flag in flags[labelled]]
    labels = [shorten(fit.structure.labels[i]) + remark for i, remark in zip(at[labelled], remarks, strict=True)]
    ax.set_yticks(labelled, labels, parse_math=False)
    kind = {"wald": "Wald", "bca": "BCa"}.get(method.lower(), method)
    title = f"estimate and {100 * level:g}% {kind} interval" if not np.isnan(ends).all() else "estimate (no intervals)"
    name_axes(ax, xlabel=title + ("" if single.converged else f"; status: {single.status}"))
    return ax


def _draw_rows(ax: Any, values: np.ndarray, ends: np.ndarray, flags: np.ndarray) -> None:
    rows, is_dense = np.arange(len(values)), len(values) > _MOST_LABELS
    size = 2.5 if is_dense else 5
    # Where a search gave up on its way to infinity says nothing, so it does not set the scale.
    low, high = _limits(np.concatenate([values[flags != "unbounded"], ends.ravel()]))
    known = ~np.isnan(ends).any(axis=1)
    bars = np.clip(ends[known], low, high).T
    ax.hlines(rows[known], *bars, color=COLOURS[0], linewidth=0.6 if is_dense else 1.5, alpha=0.6)
    sound, flagged = {"color": COLOURS[0]}, {"color": COLOURS[1], "markerfacecolor": "none"}
    inside, marks = (low <= values) & (values <= high), {}
    for name, chosen, style in (("", flags == "", sound), (_kinds(flags), flags != "", flagged)):
        marks[name] = ax.plot(values[chosen & inside], rows[chosen & inside], "o", markersize=size, **style)[0]
    for edge, arrow, beyond in ((low, "<", np.less), (high, ">", np.greater)):
        for chosen, style in ((beyond(ends, edge).any(axis=1), sound), (beyond(values, edge), flagged)):
            ax.plot(np.full(chosen.sum(), edge), rows[chosen], arrow, markersize=size + 1, clip_on=False, **style)
    if low < 0 < high:
        ax.axvline(0, **GUIDE)
    if is_dense and (kinds := _kinds(flags)):  # most rows have no label to say so
        add_legend(ax, [(kinds, marks[kinds])], loc="lower right", bbox_to_anchor=(1, 1))
    margin = max(0.6, 0.01 * len(rows))
    ax.set(xlim=(low, high), ylim=(rows[-1] + margin, -margin))


def _kinds(flags: np.ndarray) -> str:
    kinds, counts = np.unique(flags[flags != ""], return_counts=True)
    return ", ".join(f"{count:,} {kind}" for kind, count in zip(kinds, counts, strict=True))


def _limits(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    margin = 0.08 * np.ptp(finite) or 0.5 * abs(finite[0]) or 1.0
    return float(finite.min() - margin), float(finite.max() + margin)
