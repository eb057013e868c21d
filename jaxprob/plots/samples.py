"""Many values of each element, with a panel for each: a batch's estimates, and a sampler's draws."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError
from jaxprob.parameters.specs import to_numbers
from jaxprob.parameters.structure import Structure
from jaxprob.plots.canvas import COLOURS, GUIDE, add_legend, add_remark, name_axes, open_panels, shorten
from jaxprob.plots.selection import Names, choose, flatten, maximised, require_result

_MOST_PANELS = 12
_FAR = 6  # times the spread of the middle 80%: beyond 15 standard deviations of a normal


def sampling_distribution(
    fits: Any, names: Names = None, *, truth: Mapping[str, Any] | None = None, ax: Any = None
) -> Any:
    """A histogram of each element's estimates over the fits of a batch, or of a bootstrap, that converged.

    The curve is the normal density that the fits' median standard error claims. A line marks the value in `truth`, a
    dict like `params`, or a bootstrap's original estimate. Returns the axes, or an array of them for several elements.
    """
    require_result(fits, "elements", "a batch or a bootstrap")
    if not np.ndim(fits.status):
        raise InputError("This plot takes a batch or a bootstrap. For one fit, use jp.plots.estimates.")
    is_bootstrap = truth is None and hasattr(fits, "original")
    marked = (
        fits.original.elements.values if is_bootstrap else _to_elements(fits.structure, {} if truth is None else truth)
    )
    panels = _open(fits.structure, names, maximised(fits), ax, most_across=3, size=(3.4, 2.5))
    flags, errors = flatten(fits.flags, 1), fits.elements.stderr
    entries: dict[str, Any] = {}
    for element, panel in panels:
        usable = fits.converged & (flags[:, element] != "not_identified")
        values = _central(fits.elements.values[usable, element])
        if values.size:
            entries |= _histogram(panel, values, errors[usable, element])
        if np.isfinite(marked[element]):
            line = panel.axvline(marked[element], **GUIDE | {"color": COLOURS[2], "linewidth": 1.5, "zorder": 3})
            entries["original" if is_bootstrap else "truth"] = line
        if len(values) < len(fits):
            add_remark(panel, f"{len(fits) - len(values):,} of {len(fits):,} failed or far off")
        name_axes(panel, xlabel=shorten(fits.structure.label(element)))
        panel.set_yticks([])
    return _close(panels, entries, ax is None)


def traces(posterior: Any, names: Names = None, *, ax: Any = None) -> Any:
    """Each element's draws in order, with a line for each chain.

    `posterior` is a `Posterior`, or a dict of arrays of shape (chains, draws, ...). Returns the axes, or an array of
    them for several elements.
    """
    draws = getattr(posterior, "draws", posterior)
    shapes = {np.shape(leaf)[:2] for leaf in jax.tree.leaves(draws)} if isinstance(draws, Mapping) else set()
    if len(shapes) != 1 or len(min(shapes)) < 2 or 0 in min(shapes):
        raise InputError(
            "This plot takes a Posterior, or a dict of arrays that all have the shape (chains, draws, ...)."
        )
    structure = getattr(posterior, "structure", None) or Structure(
        {name: jax.tree.map(lambda leaf: np.zeros(leaf.shape[2:]), tree) for name, tree in draws.items()}, {}
    )
    values = flatten({name: draws[name] for name in structure.trees}, 2)
    varies = (values != values[:1, :1]).any(axis=(0, 1))
    panels = _open(structure, names, varies if varies.any() else ~varies, ax, most_across=2, size=(5.0, 1.7))
    entries = {}
    for element, panel in panels:
        for (chain, line), colour in zip(enumerate(values[..., element]), itertools.cycle(COLOURS)):
            entries[f"chain {chain}"] = panel.plot(line, color=colour, linewidth=0.5, alpha=0.75)[0]
        name_axes(panel, title=shorten(structure.label(element)), xlabel="draw")
        panel.margins(x=0)
    return _close(panels, entries if 1 < len(entries) <= len(COLOURS) else {}, ax is None)


def _to_elements(structure: Structure, truth: Mapping[str, Any]) -> np.ndarray:
    """The true value of every element; NaN where none is given."""
    if not isinstance(truth, Mapping):
        raise InputError(f'truth must map names to values, as in {{"b": 0.5}}, not {truth!r:.80}.')
    values = np.full(structure.size, np.nan)
    leaves: list[Any] = structure.split(values)  # views
    for name, given in truth.items():
        for i, element, value in structure.assign(name, given, "truth"):
            array, place = to_numbers(value, f"truth[{name!r}]"), leaves[i][(*(element or ()), ...)]
            if array.size != 1 and array.shape != place.shape:
                raise InputError(f"truth[{name!r}] has shape {array.shape}, but must have shape {place.shape}.")
            place[...] = array.squeeze() if array.size == 1 else array
    return values


def _open(
    structure: Structure, names: Names, usual: np.ndarray, ax: Any, most_across: int, size: tuple[float, float]
) -> list[tuple[int, Any]]:
    """Each element that is drawn, with its axes. Without names, as many are drawn as there are axes in `ax`."""
    at = choose(structure, names, usual)
    room = _MOST_PANELS if ax is None else max(np.size(ax), 1) if names is None else len(at)
    panels = open_panels(ax, min(len(at), room), most_across, size)
    if ax is None and len(at) > room:
        panels[0].figure.suptitle(f"The first {room} of {len(at):,} elements; choose with names=", fontsize="small")
    return list(zip(at.tolist(), panels, strict=False))


def _close(panels: list[tuple[int, Any]], entries: Mapping[str, Any], is_own_figure: bool) -> Any:
    axes = np.array([panel for _, panel in panels])
    if entries and is_own_figure:
        add_legend(axes[0].figure, entries.items(), loc="outside lower center", ncols=len(entries))
    elif entries:
        add_legend(axes[0], entries.items())
    return axes if len(axes) > 1 else axes[0]


def _central(values: np.ndarray) -> np.ndarray:
    """The finite values, less any so far out that the rest would share one bar."""
    values = values[np.isfinite(values)]
    if not values.size:
        return values
    low, middle, high = np.percentile(values, [10, 50, 90])
    is_spike = high - low <= 1e-6 * abs(middle)  # most are on a bound, or zero, and the others are what there is to see
    return values if is_spike else values[abs(values - middle) <= _FAR * (high - low)]


def _histogram(ax: Any, values: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
    """Draw the bars and the normal curve. Returns the curve's entry in the legend, if there is one."""
    errors = errors[errors > 0]
    ax.hist(values, _bin_edges(values.astype(float)), density=True, color=COLOURS[0], alpha=0.6)
    if not errors.size:
        return {}
    spread, z = np.median(errors), np.linspace(-3.5, 3.5, 101)
    density = np.exp(-(z**2) / 2) / (spread * np.sqrt(2 * np.pi))
    return {"normal, with the median std. error": ax.plot(values.mean() + spread * z, density, color=COLOURS[1])[0]}


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Estimates from counts lie on a lattice. Each bar then spans a whole number of its steps."""
    low, span, count = values.min(), np.ptp(values), int(np.clip(np.sqrt(len(values)), 5, 50))
    if span <= 1e-9 * abs(low):
        return np.asarray(low + np.array([-0.01, 0.01]) * (abs(low) or 1))
    gaps = np.diff(np.sort(values))
    gaps = gaps[gaps > 1e-5 * span]  # the others are the solver's tolerance
    if not gaps.size or gaps.min() < span / 1000 or abs(gaps / gaps.min() - np.round(gaps / gaps.min())).max() > 0.01:
        return np.linspace(low, values.max(), count + 1)
    step = gaps.min()
    width = step * np.ceil(span / step / count)
    return np.arange(low - step / 2, low + span + width, width)
