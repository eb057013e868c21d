"""The table of an experiment: as a frame, as CSV, and in short for a terminal."""

import json
import textwrap
from collections import Counter
from typing import Any

import numpy as np

from jaxprob.experiments.study import Study
from jaxprob.experiments.sums import POOLED, Tally
from jaxprob.extras import require
from jaxprob.results.summary import align, number

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_MOST_ELEMENTS = 10  # a parameter with more is shown by its pooled row
_MOST_LINES = 36


def tabulate(study: Study, tallies: dict[str, Tally]) -> Any:
    """One row per grid point, estimator and parameter. The grid's columns come first."""
    rows = []
    for point, estimator, key in study.cells:
        for row in tallies[key].rows():
            row = {"estimator": estimator.name, **row}
            if not study.is_simulated:
                row = {"estimate" if name == "truth" else name: value for name, value in row.items()}
            # A hyperparameter may be called "mean" or "variance".
            taken = {*row, "truth", "estimate", "stderr", "status", "flag"}
            rows.append({"grid." * (name in taken) + name: _to_cell(value) for name, value in point.items()} | row)
    table = require("pandas").DataFrame(rows)
    return table if study.replicates else table[~is_pooled(table)].loc[:, :"flag"].reset_index(drop=True)


def to_csv(table: Any) -> bytes:
    """A quote goes before text that a spreadsheet would run as a formula."""

    def defuse(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    return str(table.map(defuse).rename(columns=defuse).to_csv(index=False, lineterminator="\n")).encode()


def is_pooled(table: Any) -> Any:
    return table["parameter"].str.endswith(POOLED)


def select(table: Any, most: int = _MOST_ELEMENTS) -> Any:
    """The rows that show each parameter: by its elements, or by its pooled row if it has more than `most`."""
    owners, pooled = table["parameter"].str.partition("[")[0], is_pooled(table)
    is_wide = table["parameter"].mask(pooled).groupby(owners).transform("nunique") > most
    return table[pooled == (is_wide & pooled.groupby(owners).transform("any"))]


def summarise(study: Study, table: Any, tallies: dict[str, Tally]) -> str:
    keys = [*table.columns[: len(study.grid)], "estimator", "parameter"]
    figures = ["truth"] if study.is_simulated else ["estimate", "stderr"]
    figures += ["bias", "variance", "rmse", "coverage", "used"] if study.replicates else ["status"]
    shown = select(table)
    if len(shown) > _MOST_LINES and study.is_simulated:
        shown = select(table, most=1)
    if len(shown) > _MOST_LINES and study.grid:  # whole grid points, spread from the first to the last
        points = shown.groupby(keys[:-2], sort=False).ngroup()
        count = max(1, _MOST_LINES // points.value_counts().max())
        shown = shown[points.isin(np.linspace(0, points.max(), count).round())]
    shown = shown[keys + figures].dropna(axis=1, how="all")
    cells = [[_to_text(cell) for cell in row] for row in shown.head(_MOST_LINES).itertuples(index=False)]
    lines = align([[*row, ""] for row in (list(shown.columns), *cells)])
    if len(cells) < len(table):
        pooled = f" {POOLED} averages over a parameter's elements." * bool(is_pooled(shown).any())
        lines.append(f"{len(cells)} of {len(table):,} rows.{pooled}")
    kind = "simulated" if study.is_simulated else "bootstrap"
    size = f"{study.replicates:,} {kind} replicates, seed {study.seed}" if study.replicates else "One fit each"
    return "\n".join([study.title, size, "", *lines, "", *(textwrap.fill(n, 100) for n in _notes(study, tallies))])


def _notes(study: Study, tallies: dict[str, Tally]) -> list[str]:
    notes = [f"Dropped {study.dropped:,} rows with missing values."] * bool(study.dropped)
    failures: dict[str, Counter[str]] = {}
    for key, estimator in (item for group in study.groups for item in group.estimators.items()):
        counts = failures.setdefault(estimator.name, Counter())
        counts.update({status: n for status, n in tallies[key].statuses.items() if not estimator.succeeded(status)})
        status = next(iter(tallies[key].facts.values())).get("status", "converged")
        if not estimator.succeeded(status):
            notes.append(f"A fit of {estimator.name} to all the data failed ({status}): do not use its estimates.")
    for name, counts in failures.items():
        if counts:
            kinds = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
            notes.append(f"Failed fits of {name}, which are left out of every figure: {kinds}.")
    return list(dict.fromkeys(notes)) or ["No fit failed."]


def _to_cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _to_text(cell: Any) -> str:
    return number(cell, 4) if isinstance(cell, float) else str(cell)
