"""Estimates, with their intervals."""

from typing import Any, NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.plots.canvas import COLOURS, GUIDE, add_legend, name_axes, open_axes, shorten
from jaxprob.plots.selection import Names, choose, flatten, listed, maximised, require_result

_MOST_LABELS = 40


class _Rows(NamedTuple):
    at: np.ndarray  # among all elements
    values: np.ndarray
    ends: np.ndarray
    flags: np.ndarray
    title: str


def estimates(fit: Any, names: Names = None, *, level: float = 0.95, method: str | None = None, ax: Any = None) -> Any:
    """A row for each element, with its estimate and its interval from `fit.confint(level, method)`.

    `fit` is one fit or a bootstrap, or a posterior with its means and credible intervals. Held and integrated
    parameters are left out unless they are in `names`. A flagged estimate is a hollow orange mark, and an arrow at the
    edge stands for a value or an end that runs off the axis.
    """
    at, values, ends, flags, title = (_of_posterior if hasattr(fit, "draws") else _of_fit)(fit, names, level, method)
    count = len(at) if len(at) <= _MOST_LABELS else _MOST_LABELS // 2
    labelled, ax = np.linspace(0, len(at) - 1, count).round().astype(int), open_axes(ax, height=1.1 + 0.22 * count)
    _draw_rows(ax, values, ends, flags)
    remarks = [f" ({flag})" if flag and count == len(at) else "" for flag in flags[labelled]]
    labels = [shorten(fit.structure.label(i)) + remark for i, remark in zip(at[labelled], remarks, strict=True)]
    ax.set_yticks(labelled, labels, parse_math=False)
    name_axes(ax, xlabel=title)
    return ax


def _of_fit(fit: Any, names: Names, level: float, method: str | None) -> _Rows:
    require_result(fit, "elements", "a fit, a bootstrap or a posterior")
    single = getattr(fit, "original", fit)
    if np.ndim(single.status):
        raise InputError("This plot takes one fit, such as fits[0]. For a batch, use jp.plots.sampling_distribution.")
    method = method or ("wald" if single is fit else "percentile")
    if single is not fit and method == "wald":
        raise InputError('A bootstrap has "percentile" and "bca" intervals. For "wald", plot its .original.')
    at = choose(fit.structure, names, maximised(single))
    if names is None and method == "profile":  # which takes refits, so only what is drawn gets one
        names = [fit.structure.label(i) for i in at]
    ends = flatten(fit.confint(level, method, None if names is None else listed(names)))
    ends = ends.reshape(-1, 2)[at if names is None else slice(None)]
    kind = {"wald": "Wald", "bca": "BCa"}.get(method.lower(), method)
    title = "estimate (no intervals)" if np.isnan(ends).all() else f"estimate and {100 * level:g}% {kind} interval"
    title += "" if single.converged else f"; status: {single.status}"
    return _Rows(at, single.elements.values[at], ends, flatten(single.flags)[at], title)


def _of_posterior(posterior: Any, names: Names, level: float, method: str | None) -> _Rows:
    if method is not None:
        raise InputError("A posterior has central credible intervals, so it takes no method.")
    at = choose(posterior.structure, names, ~posterior.held)
    ends, flags = flatten(posterior.interval(level)).reshape(-1, 2)[at], np.where(posterior.held[at], "fixed", "")
    title = f"mean and {100 * level:g}% credible interval" + ("; not reliable" if posterior.message else "")
    return _Rows(at, flatten(posterior.mean)[at], ends, flags, title)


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
