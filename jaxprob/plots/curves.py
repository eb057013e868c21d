"""Curves: along a solver's steps, a profile, and a hyperparameter."""

from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.plots.canvas import COLOURS, GUIDE, add_legend, add_remark, is_geometric, name_axes, open_axes, shorten
from jaxprob.plots.selection import Names, belongs_to, choose, maximised, require_result

_MOST_MEMBERS = 50
_MOST_MARKERS = 30  # on one line
_MOST_NAMED = len(COLOURS) - 1  # the last is black


def history(fit: Any, *, best: float | None = None, label: str | None = None, ax: Any = None) -> Any:
    """The objective after each step; for a batch, that of its first members.

    Given `best`, the objective at the optimum, it draws the excess over that on a log scale, which shows the rate of
    convergence. A minibatch solver's history is a noisy estimate, whose steps below `best` leave gaps there.

    Fits drawn on the same `ax` get their own colours, and `label` or their solver's name in the legend.
    """
    require_result(fit, "history", "a fit")
    curves = np.atleast_2d(fit.history)
    shown = curves[:_MOST_MEMBERS] - (best or 0)
    shown = np.where(np.isfinite(shown) & (best is None or shown > 0), shown, np.nan)
    ax = open_axes(ax)
    earlier = [(line.get_label(), line) for line in ax.lines if line.get_gid() == "history"]
    colour = COLOURS[len(earlier) % len(COLOURS)]
    style = _line_style(shown.shape[1]) if len(curves) == 1 else {"linewidth": 0.8, "alpha": 0.5}
    first = ax.plot(np.arange(1, shown.shape[1] + 1), shown.T, color=colour, **style)[0]
    first.set(label=label or fit.solver, gid="history")
    add_legend(ax, [*earlier, (first.get_label(), first)])
    if np.isnan(shown).all():
        add_remark(ax, "no steps to show")
    elif best is not None:
        ax.set_yscale("log")
    if len(curves) > len(shown):
        add_remark(ax, f"the first {len(shown)} of {len(curves):,} fits")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    name_axes(ax, xlabel="step", ylabel="objective" if best is None else "objective above the optimum")
    return ax


def profile(curve: Any, *, level: float = 0.95, ax: Any = None) -> Any:
    """The deviance along `fit.profile(name)`. The interval at `level` is where it lies below the dashed line."""
    require_result(curve, "deviance", 'a profile, as from fit.profile("b")')
    cutoff, order, ax = curve.cutoff(level), np.argsort(curve.values), open_axes(ax)
    ax.plot(curve.values[order], curve.deviance[order], color=COLOURS[0], **_line_style(len(order)))
    add_legend(ax, [(f"limit of the {100 * level:g}% interval", ax.axhline(cutoff, **GUIDE))])
    name_axes(ax, xlabel=curve.label, ylabel="deviance")
    return ax


def path(fits: Any, names: Names = None, *, ax: Any = None) -> Any:
    """Each coefficient along a `jp.path`, with the largest named in the legend. A fit that failed leaves a gap.

    Without `names`, it draws the parameter that a built-in model's prior is on, or else all that are estimated.
    """
    require_result(fits, "converged", "the result of jp.path")
    require_result(fits, "over", "the result of jp.path")
    usual = maximised(fits) & (belongs_to(fits.structure, [fits.model.latent]) if fits.model.latent else True)
    at, ax = choose(fits.structure, names, usual), open_axes(ax, width=7.6)
    order = _lay_out_grid(ax, fits.values, fits.over)
    x, lines = fits.values[order], np.where(fits.converged[:, None], fits.elements.values[:, at], np.nan)[order]
    sizes = np.nan_to_num(abs(lines), posinf=0).max(axis=0)
    named = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_NAMED])
    labels = [shorten(fits.structure.label(i)) for i in at[named]]
    entries = [
        (label, ax.plot(x, lines[:, j], color=colour, zorder=3, **_line_style(len(x)))[0])
        for label, j, colour in zip(labels, named, COLOURS, strict=False)
    ]
    if count := len(at) - len(named):
        # One line with breaks, as thousands of separate ones are slow to draw.
        rest = np.vstack([np.delete(lines, named, axis=1), np.full(count, np.nan)]).T.ravel()
        grey = ax.plot(np.tile([*x, np.nan], count), rest, color="0.6", linewidth=0.6, alpha=0.7)[0]
        entries.append((f"{count:,} other{'s' * (count > 1)}", grey))
    add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1))
    if failed := np.count_nonzero(~fits.converged):
        add_remark(ax, f"{failed:,} of {len(fits):,} values did not converge")
    name_axes(ax, ylabel="estimate")
    return ax


def cross_validation(result: Any, *, ax: Any = None) -> Any:
    """The held-out log-likelihood with a band of one standard error, and the two values that it selects."""
    require_result(result, "one_se", "the result of jp.cross_validate")
    ax = open_axes(ax)
    order = _lay_out_grid(ax, result.values, result.over)
    x, mean, stderr = result.values[order], result.mean[order], result.stderr[order]
    mean = np.where(np.isfinite(mean), mean, np.nan)
    line = ax.plot(x, mean, color=COLOURS[0], **_line_style(len(x)))[0]
    band = ax.fill_between(x, mean - stderr, mean + stderr, color=COLOURS[0], alpha=0.2, linewidth=0)
    entries = {"mean ± 1 std. error": (band, line)}
    for name, colour, dashes in (("best", COLOURS[1], "-"), ("one_se", COLOURS[2], "--")):
        value = getattr(result, name)
        entries[f"{name} = {value:.4g}"] = ax.axvline(value, color=colour, linestyle=dashes, linewidth=1.2)
    add_legend(ax, entries.items())
    if failed := np.isnan(mean).sum():
        add_remark(ax, f"{failed:,} of {len(x):,} values have no score")
    name_axes(ax, ylabel="held-out log-likelihood per row")
    return ax


def _lay_out_grid(ax: Any, values: np.ndarray, name: str) -> np.ndarray:
    """Scale and name the x axis for a hyperparameter. Returns the positions of its finite values, in order."""
    order = np.argsort(values)
    order = order[np.isfinite(values[order])]
    if not order.size:
        raise InputError(f"There is nothing to plot: {name!r} has no finite value.")
    grid = values[order]
    if is_geometric(grid):
        ax.set_xscale("log")
    elif grid[0] == 0 < grid[-1] and is_geometric(grid[grid > 0]):  # no penalty at all, beside a geometric grid
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(grid[grid > 0][0])))
    name_axes(ax, xlabel=name)
    return order


def _line_style(points: int) -> dict[str, Any]:
    return {"linewidth": 1.5, "marker": "o" if points <= _MOST_MARKERS else None, "markersize": 3.5}
