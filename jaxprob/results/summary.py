"""How results show themselves: one description, as text at a prompt and as a table in a notebook."""

import html
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jaxprob.errors import name_some
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import FIXED, FLAGS, NONE

MOST_ROWS = 100
ESTIMATORS = {"MLE": "Maximum likelihood", "MAP": "Maximum a posteriori", "EB": "Empirical Bayes"}

_LAST_ROWS = 10  # of a table that is cut short
_INTEGRATED_ROWS = 5  # of each parameter that was integrated out
_RULE = "border-bottom:1px solid #8888"  # a translucent grey is the only colour, so that any theme suits


class Summary(str):
    """Text that shows as itself, not in quotes, and as an HTML table in a notebook.

    Args:
        heading: lines above the table. The first is the title.
        rows: the table, with its header first. The first column names a row and the last remarks on it; those between
            hold numbers. A short row is filled with blanks.
        notes: paragraphs below the table. Empty ones are left out.

    Everything is plain text, and is escaped here.
    """

    heading: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __new__(
        cls, heading: str | Iterable[str] = (), rows: Sequence[Sequence[str]] = (), notes: Iterable[str] = ()
    ) -> "Summary":
        heading, notes = [heading] if isinstance(heading, str) else list(heading), [note for note in notes if note]
        table = [[*row, *[""] * (len(rows[0]) - len(row))] for row in rows]
        blocks = heading, align(table), [textwrap.fill(note, 100) for note in notes]
        summary = super().__new__(cls, "\n\n".join("\n".join(lines) for lines in blocks if lines))
        summary.heading, summary.rows, summary.notes = heading, table, notes
        return summary

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (self.heading, self.rows, self.notes)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        parts = [_tag("div", html.escape(line), "" if i else "font-weight:bold") for i, line in enumerate(self.heading)]
        parts += [_html_table(self.rows)] if self.rows else []
        parts += [_tag("div", html.escape(note), "max-width:50em;opacity:.8") for note in self.notes]
        # These classes keep MathJax from reading a $ in a name as the start of a formula.
        return "\n".join(['<div class="jaxprob tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


class Summarised:
    """A result that shows as its `summary()`."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first and last columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if j in (0, len(row) - 1) else cell.rjust(width)
            for j, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _html_table(rows: list[list[str]]) -> str:
    used = [j for j, column in enumerate(zip(*rows, strict=True)) if any(column)]

    def line(row: list[str], tag: str, style: str = "") -> str:
        sides = {j: "left" if j in (0, len(row) - 1) else "right" for j in used}
        cells = (_tag(tag, html.escape(row[j]), f"text-align:{sides[j]};padding:.2em .7em;{style}") for j in used)
        return _tag("tr", "".join(cells))

    head, body = line(rows[0], "th", _RULE), "\n".join(line(row, "td") for row in rows[1:])
    style = "border-collapse:collapse;margin:.6em 0;white-space:nowrap;font-variant-numeric:tabular-nums"
    return _tag("table", _tag("thead", head) + _tag("tbody", body), style)


def _tag(name: str, markup: str, style: str = "") -> str:
    return f'<{name} style="{style}">{markup}</{name}>' if style else f"<{name}>{markup}</{name}>"


def number(value: Any, digits: int) -> str:
    return (
        "" if np.isnan(value) else f"{value:.{digits}g}" if abs(value) < 10**digits else f"{value:.{max(digits, 7)}g}"
    )


def probability(value: Any) -> str:
    return "" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def tails(level: float) -> list[str]:
    """The headers of an interval's two ends."""
    return [f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%"]


def cut_short(items: Sequence[int], row: Callable[[int], list[str]], first: int, last: int = 0) -> list[list[str]]:
    """Rows for the first and the last items, and between them one that counts the rest."""
    if len(items) <= first + last + 1:
        return [row(i) for i in items]
    gap = [f"... {len(items) - first - last:,} more"]
    return [*map(row, items[:first]), gap, *map(row, items[len(items) - last :])]


def spaced(count: int) -> np.ndarray:
    """The positions of up to a dozen rows, evenly spread from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, 12)).round().astype(int))


def element_rows(
    structure: Structure, cells: Callable[[int], list[str]], integrated: Collection[str] = ()
) -> list[list[str]]:
    """Each element's label and `cells`, cut short if there are many. Integrated parameters get a few rows, last."""

    def row(element: int) -> list[str]:
        return [structure.label(element), *cells(element)]

    if not integrated:
        first = MOST_ROWS // 2 if structure.size > MOST_ROWS else MOST_ROWS
        return cut_short(range(structure.size), row, first, _LAST_ROWS)
    rows = []
    for leaf in sorted(structure.leaves, key=lambda leaf: leaf.name in integrated):
        elements = range(structure.size)[leaf.elements]
        rows += cut_short(elements, row, _INTEGRATED_ROWS if leaf.name in integrated else len(elements))
    return rows


def summarise(fit: Any, level: float, reach: float) -> Summary:
    elements, integrated = fit.elements, fit.integrated
    stderr, ends, pvalues = elements.stderr, elements.wald(reach), elements.pvalues

    def cells(i: int) -> list[str]:
        leaf, flag = fit.structure.leaf_of(i), elements.flags[i]
        spread = [number(value, 4) if flag == NONE else "" for value in (stderr[i], *ends[i])]
        # A test against 0 means nothing for a scale, a probability or a random effect.
        is_tested = _spans_zero(leaf) and leaf.name not in integrated
        remark = FLAGS[flag] or "integrated" * (leaf.name in integrated)
        return [number(elements.values[i], 6), *spread, probability(pvalues[i]) if is_tested else "", remark]

    header = ["", "estimate", "std. error", *tails(level), "p-value", ""]
    return Summary(_heading(fit), [header, *element_rows(fit.structure, cells, integrated)], _notes(fit))


def _heading(fit: Any) -> list[str]:
    facts = [f"{fit.n_obs:,.10g} observations"] if fit.n_obs else []
    facts += [f"{fit.n_params:,} parameter{'s' * (fit.n_params != 1)}", fit.solver]
    if fit.estimator == "EB":
        measures = [f"log marginal likelihood {fit.log_marginal_likelihood:.4f}"]
    else:
        measures = [f"log-likelihood {fit.log_likelihood:.4f}"]
    measures += [f"log-posterior {fit.log_posterior:.4f}"] if fit.estimator == "MAP" else []
    measures += [f"AIC {fit.aic:.2f}"] + ([f"BIC {fit.bic:.2f}"] if fit.n_obs else [])
    return [f"{ESTIMATORS[fit.estimator]}: {fit.status.replace('_', ' ')}", ", ".join(facts), ", ".join(measures)]


def _notes(fit: Any) -> list[str]:
    notes = [fit.message]
    if fit.classes is not None:
        labels = [repr(label) for label in fit.classes.tolist()]
        is_binary = fit.model.classes.count == 2
        notes.append(
            f"The positive class is {labels[1]}, against {labels[0]}."
            if is_binary
            else f"Classes: {name_some(labels, 20)}."
        )
    if len(fit.dropped):
        notes.append(
            f"Dropped {len(fit.dropped):,} row{'s' * (len(fit.dropped) > 1)} with missing values: "
            f"{name_some(fit.dropped)}."
        )
    if fit.cov in ("sandwich", "clustered"):
        notes.append(f"Standard errors are from the {'clustered ' * (fit.cov == 'clustered')}sandwich.")
    elif fit.estimator == "MAP" and (fit.elements.flags != FIXED).any() and fit.elements.root is not None:
        notes.append("Standard errors are from the curvature of the posterior at its mode.")
    return notes + (fit.model.notes(fit) if fit.model.notes else [])


def _spans_zero(leaf: Any) -> bool:
    return bool(leaf.spec.domain.elementwise and leaf.spec.domain.low < 0 < leaf.spec.domain.high)
