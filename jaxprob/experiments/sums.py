"""What is kept of many fits: sums that merge, and the figures that follow from them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxprob.results.elements import AT_BOUND, NONE, ZERO

STATUSES = ("converged", "max_steps", "unbounded", "non_finite", "stalled")
COUNTS = ("at_bound", "zero", "no_interval")
POOLED = "[*]"  # ends the label of a row that averages over the elements of one parameter

Facts = dict[str, dict[str, Any]]


class Moments(NamedTuple):
    """The count, the mean and the sums of the powers of deviations from it, which unlike raw sums do not cancel."""

    size: np.ndarray
    mean: np.ndarray
    second: np.ndarray
    third: np.ndarray
    fourth: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Over the first axis, leaving out NaN."""
        present = ~np.isnan(values)
        size = present.sum(axis=0)
        mean = np.where(present, values, 0).sum(axis=0) / np.maximum(size, 1)
        deviations = np.where(present, values - mean, 0)
        squares = deviations**2
        return cls(1.0 * size, mean, squares.sum(axis=0), (squares * deviations).sum(axis=0), (squares**2).sum(axis=0))

    def merge(self, other: "Moments") -> "Moments":
        size = self.size + other.size
        mean = self.mean + (other.mean - self.mean) * other.size / np.maximum(size, 1)
        return Moments(size, mean, *(self._about(mean) + other._about(mean)))

    def _about(self, centre: np.ndarray) -> np.ndarray:
        shift = self.mean - centre
        second = self.second + self.size * shift**2
        third = self.third + 3 * shift * self.second + self.size * shift**3
        fourth = self.fourth + 4 * shift * self.third + 6 * shift**2 * self.second + self.size * shift**4
        return np.stack([second, third, fourth])


class Estimates(NamedTuple):
    """Some fits' estimated elements. Each array has a row per fit."""

    labels: list[str]
    status: np.ndarray
    values: np.ndarray
    stderr: np.ndarray
    flags: np.ndarray


@dataclass(frozen=True)
class Tally:
    """The replicates so far of one estimator at one grid point.

    Attributes:
        facts: for each label, the columns that do not depend on the replicates.
        moments: each of shape (5, labels): of the estimate, its error, the error squared, whether the interval
            covers, and the standard error.
        counts: shape (len(COUNTS), labels).
    """

    parts: int
    facts: Facts
    statuses: dict[str, int]
    moments: Moments
    counts: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, fits: Estimates, succeeded: np.ndarray, facts: Facts, reach: float) -> "Tally":
        """One part. `reach` is the half-width of an interval, in standard errors."""
        used = succeeded[:, None] & np.isin(fits.flags, (NONE, AT_BOUND, ZERO)) & np.isfinite(fits.values)
        values, stderr = np.where(used, fits.values, np.nan), np.where(used, fits.stderr, np.nan)
        errors = values - np.array([facts[label]["truth"] for label in fits.labels])
        # Without a standard error the interval is the point itself. Leaving such fits out would flatter coverage.
        covers = np.where(np.isnan(errors), np.nan, abs(errors) <= reach * np.nan_to_num(stderr))
        measures = np.stack([values, errors, errors**2, covers, stderr], axis=1)
        marks = [succeeded[:, None] & (fits.flags == flag) for flag in (AT_BOUND, ZERO)] + [used & np.isnan(stderr)]
        counts = np.sum(marks, axis=1)

        # The elements of one fit are correlated, so they are averaged within it before Monte Carlo errors are taken.
        owners = np.array([label.partition("[")[0] for label in fits.labels])
        pools = {f"{name}{POOLED}": owners == name for name, size in Counter(owners.tolist()).items() if size > 1}
        measures = np.dstack([measures, *(measures[..., pool].mean(axis=-1) for pool in pools.values())])
        counts = np.column_stack([counts, *(counts[:, pool].sum(axis=-1) for pool in pools.values())])
        facts = {label: facts[label] for label in fits.labels} | {label: {} for label in pools}
        return cls(1, facts, dict(Counter(fits.status.tolist())), Moments.of(measures), counts)

    @np.errstate(all="ignore")
    def merge(self, other: "Tally") -> "Tally":
        statuses = dict(Counter(self.statuses) + Counter(other.statuses))
        moments = self.moments.merge(other.moments)
        return Tally(self.parts + other.parts, self.facts, statuses, moments, self.counts + other.counts)

    @np.errstate(all="ignore")
    def rows(self) -> list[dict[str, Any]]:
        """A row of the table for each label. `_mcse` is a Monte Carlo standard error."""
        size, _, second, _, fourth = self.moments
        means = np.where(size > 0, self.moments.mean, np.nan)
        variances = np.where(size > 1, second / (size - 1), np.nan)
        (mean, bias, mse, coverage, stderr), mcse = means, np.sqrt(variances / size)
        spread = np.sqrt(np.maximum(fourth / size - variances**2 * (size - 3) / (size - 1), 0) / size)
        is_pooled = np.array([label.endswith(POOLED) for label in self.facts])
        has_intervals = (size[-1] > 0).any()  # false if standard errors were skipped
        signed = {"mean": mean, "bias": bias, "bias_mcse": mcse[1], "variance": variances[0]}
        signed |= {"variance_mcse": spread[0]}
        columns = {name: np.where(is_pooled, np.nan, values) for name, values in signed.items()} | {
            "rmse": np.sqrt(mse),
            "rmse_mcse": np.where(mse == 0, mcse[2], mcse[2] / (2 * np.sqrt(mse))),  # the delta method
            "coverage": np.where(has_intervals, coverage, np.nan),
            "coverage_mcse": np.where(has_intervals, mcse[3], np.nan),
            "mean_stderr": stderr,
            "used": size[0].astype(int),
            **dict(zip(COUNTS, self.counts, strict=True)),
        }
        statuses = {"replicates": sum(self.statuses.values()), **dict.fromkeys(STATUSES, 0), **self.statuses}
        return [
            {"parameter": label, **facts, **{name: values[i].item() for name, values in columns.items()}, **statuses}
            for i, (label, facts) in enumerate(self.facts.items())
        ]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"moments": np.array(self.moments).tolist(), "counts": self.counts.tolist()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Tally":
        moments, counts = Moments(*np.array(saved["moments"], float)), np.array(saved["counts"], int)
        return cls(saved["parts"], saved["facts"], saved["statuses"], moments, counts)
