"""What all figures share: their axes, colours and text."""

from collections.abc import Iterable
from math import ceil
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.extras import require

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GUIDE = {"color": "0.5", "linewidth": 0.8, "linestyle": "--", "zorder": 1.8}  # a line to compare with
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "grid.color": "0.5",
    "grid.alpha": 0.16,
}

_LONGEST_LABEL = 32


def open_axes(ax: Any, width: float = 6.4, height: float = 3.8) -> Any:
    """The user's axes as they are, or new ones."""
    return open_panels(ax, 1, 1, (width, height))[0]


def open_panels(ax: Any, count: int, most_across: int, size: tuple[float, float]) -> list[Any]:
    """`count` axes: the user's, or a new grid of them with `size` inches for each."""
    if ax is not None:
        panels, kind = list(np.ravel(ax)), require("matplotlib.axes").Axes
        if not all(isinstance(panel, kind) for panel in panels):
            raise InputError(f"ax must be matplotlib axes, as from plt.subplots(), not {ax!r:.80}.")
        if len(panels) < count:
            raise InputError(f"This plot has {count} panels, but ax has {len(panels)}. Pass more axes, or fewer names.")
        return panels[:count]
    pyplot, down = require("matplotlib.pyplot"), ceil(count / most_across)
    across = ceil(count / down)
    with pyplot.rc_context(STYLE):
        inches = max(size[0] * across, 6.4), max(size[1] * down, 3.2 if most_across > 1 else 0)
        figure = pyplot.figure(figsize=inches, layout="constrained")
        return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def shorten(label: str) -> str:
    """A long label without its middle, so that it leaves room for the plot."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"


def name_axes(ax: Any, **texts: str) -> None:
    """Set `title`, `xlabel` or `ylabel`. Names are the user's, so a $ in one starts no formula."""
    for place, text in texts.items():
        getattr(ax, f"set_{place}")(text, parse_math=False, fontsize="medium")


def add_legend(owner: Any, entries: Iterable[tuple[str, Any]], **options: Any) -> None:
    """Put (label, artist) pairs in the legend of axes or of a figure."""
    labels, artists = zip(*entries, strict=True)
    for text in owner.legend(artists, labels, frameon=False, fontsize="small", **options).get_texts():
        text.set_parse_math(False)


def add_remark(ax: Any, text: str) -> None:
    """Say what is left out, above the top right corner."""
    ax.set_title(text, loc="right", fontsize="small", alpha=0.7, parse_math=False)


def is_geometric(values: Any) -> bool:
    """Whether a grid suits a log scale: its gaps grow, so that its median lies low in its range."""
    low, high = np.min(values), np.max(values)
    return bool(low > 0 and high >= 8 * low and np.median(values) < 0.3 * high)
