"""A fit as a table of text."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxprob.errors import name_some
from jaxprob.results.elements import FIXED, FLAGS, NONE

MOST_ROWS = 100
ESTIMATORS = {"MLE": "Maximum likelihood", "MAP": "Maximum a posteriori"}


class Summary(str):
    """Text that shows as itself, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarise(fit: Any, level: float, reach: float) -> Summary:
    elements = fit.elements
    facts = [f"{fit.n_obs:,.10g} observations"] if fit.n_obs else []
    facts += [f"{fit.n_params:,} parameter{'s' * (fit.n_params != 1)}", fit.solver]
    measures = [f"log-likelihood {fit.log_likelihood:.4f}"]
    measures += [f"log-posterior {fit.log_posterior:.4f}"] if fit.estimator == "MAP" else []
    measures += [f"AIC {fit.aic:.2f}"] + ([f"BIC {fit.bic:.2f}"] if fit.n_obs else [])

    # A test against 0 means nothing for a scale or a probability.
    tested = np.concatenate(
        [np.zeros(0, bool), *(np.full(leaf.spec.init.size, _spans_zero(leaf)) for leaf in fit.structure.leaves)]
    )
    stderr, ends, pvalues, size = (elements.stderr, elements.wald(reach), elements.pvalues, len(elements.values))
    rows = [["", "estimate", "std. error", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%", "p-value", ""]]
    for i in range(size) if size <= MOST_ROWS else [*range(MOST_ROWS // 2), *range(size - 10, size)]:
        numbers = (
            [number(stderr[i], 4), *(number(end, 4) for end in ends[i])] if elements.flags[i] == NONE else [""] * 3
        )
        pvalue = (
            "" if not tested[i] or np.isnan(pvalues[i]) else "<0.0001" if pvalues[i] < 1e-4 else f"{pvalues[i]:.4f}"
        )
        rows.append(
            [fit.structure.labels[i], number(elements.values[i], 6), *numbers, pvalue, FLAGS[elements.flags[i]]]
        )
    if size > MOST_ROWS:
        rows.insert(MOST_ROWS // 2 + 1, [f"... {size - MOST_ROWS // 2 - 10:,} more", *[""] * 6])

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
    elif fit.estimator == "MAP" and (elements.flags != FIXED).any() and elements.root is not None:
        notes.append("Standard errors are from the curvature of the posterior at its mode.")
    notes += fit.model.notes(fit) if fit.model.notes else []
    heading = [f"{ESTIMATORS[fit.estimator]}: {fit.status.replace('_', ' ')}", ", ".join(facts), ", ".join(measures)]
    return Summary("\n".join([*heading, "", *align(rows), "", *(textwrap.fill(note, 100) for note in notes)]))


def number(value: Any, digits: int) -> str:
    return (
        "" if np.isnan(value) else f"{value:.{digits}g}" if abs(value) < 10**digits else f"{value:.{max(digits, 7)}g}"
    )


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


def _spans_zero(leaf: Any) -> bool:
    return bool(leaf.spec.domain.elementwise and leaf.spec.domain.low < 0 < leaf.spec.domain.high)
