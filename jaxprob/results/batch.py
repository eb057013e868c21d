"""The result of many fits."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxprob import plots
from jaxprob.data.batched import batched
from jaxprob.errors import name_some
from jaxprob.results.elements import FIXED, FLAGS, NONE, NOT_IDENTIFIED
from jaxprob.results.fit import Fit, normal_quantile
from jaxprob.results.summary import ESTIMATORS, Summary, element_rows, number, spaced, tails

_PER_MEMBER = (
    "status",
    "message",
    "log_likelihood",
    "log_posterior",
    "log_marginal_likelihood",
    "n_obs",
    "n_params",
    "steps",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchFit(Fit):
    """A `Fit` whose fields have a leading axis of members. `fit[i]` is one fit, and a slice or a mask is a batch.

    Attributes:
        groups: with `by=`, the members' ids, sorted.
        history: padded with NaN after each member's last step.
    """

    groups: np.ndarray | None = None
    alone: dict[int, Fit] = field(default_factory=dict)  # the members that were finished one at a time

    def __len__(self) -> int:
        return len(self.status)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index] if isinstance(index, int | np.integer) else np.arange(len(self))[index]
        if isinstance(at, int) and at in self.alone:
            return dataclasses.replace(self.alone[at], profiler=self.profiler and self.profiler.member(at))
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(Fit)}
        per_member = [name for name in _PER_MEMBER if fields[name] is not None]
        fields |= {name: fields[name][at] for name in (*per_member, "history")}
        fields["elements"] = jax.tree.map(lambda part: part[at], self.elements)
        fields["profiler"] = self.profiler and self.profiler.member(at)
        if isinstance(at, int):
            fields |= {name: np.asarray(fields[name]).item() for name in per_member}
            return Fit(**fields | {"history": fields["history"][: fields["steps"]]})
        fields["iterates"] = jax.tree.map(lambda values: values[at], self.iterates)
        fields["starts"] = self.starts and [self.starts[i] for i in at]
        alone = {new: self.alone[old] for new, old in enumerate(at.tolist()) if old in self.alone}
        return BatchFit(**fields, groups=None if self.groups is None else self.groups[at], alone=alone)

    @property
    def _leaves(self) -> list[Any]:
        return [batched(leaf) for leaf in super()._leaves]

    def _propagate(self, jacobian: np.ndarray) -> np.ndarray:
        errors = super()._propagate(jacobian)
        for i, fit in self.alone.items():
            errors[i] = fit.elements.propagate(jacobian[i])
        return errors

    def trouble(self) -> str:
        """What went wrong, if anything did: how many fits, how, and the first of them."""
        is_loose = (self.elements.flags == NOT_IDENTIFIED).any(axis=1) & self.converged
        troubled = np.flatnonzero(~self.converged | is_loose)
        if not troubled.size:
            return ""
        kinds, counts = np.unique(np.where(is_loose, "not_identified", self.status)[troubled], return_counts=True)
        names = troubled if self.groups is None else map(repr, self.groups[troubled].tolist())
        return (
            f"{len(troubled):,} of {len(self):,} fits need attention "
            f"({', '.join(f'{count:,} {kind}' for kind, count in zip(kinds, counts, strict=True))}): "
            f"{'members' if self.groups is None else 'groups'} {name_some(names, 5)}. The first: "
            f"{self.message[troubled[0]]}"
        )

    def summary(self, level: float = 0.95) -> Summary:
        """How each element's estimates spread over the fits that converged."""
        normal_quantile(level)
        good = self.converged
        values, flags, errors = self.elements.values[good], self.elements.flags[good], self.elements.stderr[good]

        def cells(i: int) -> list[str]:
            column = np.where(flags[:, i] == NOT_IDENTIFIED, np.nan, values[:, i])
            spread = np.nanmean(column), np.nanstd(column, ddof=1), np.nanmean(errors[:, i])
            quantiles = np.nanpercentile(column, [50 - 50 * level, 50, 50 + 50 * level], method="nearest")
            counts = np.bincount(flags[:, i], minlength=len(FLAGS))
            marks = [
                FLAGS[k] if k == FIXED else f"{counts[k]:,} {FLAGS[k]}" for k in np.flatnonzero(counts) if k != NONE
            ]
            return [*(number(value, 4) for value in (*spread, *quantiles)), ", ".join(marks)]

        lower, upper = tails(level)
        rows = [["", "mean", "std. dev.", "mean std. error", lower, "median", upper, ""]]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # columns with nothing finite
            rows += element_rows(self.structure, cells, self.integrated) if good.any() else []
        low, high = self.n_obs.min(), self.n_obs.max()
        heading = [
            f"{ESTIMATORS[self.estimator]}: {len(self):,} fits, {good.sum():,} converged",
            f"{low:,.10g}{f' to {high:,.10g}' * int(high > low)} observations each, {self.solver}",
        ]
        return Summary(heading, rows, [self.trouble()])

    def plot(self, names: str | Sequence[str] | None = None, **options: Any) -> Any:
        """A histogram of each element's estimates, by `jp.plots.sampling_distribution`."""
        return plots.sampling_distribution(self, names, **options)

    def to_frame(self, level: float = 0.95) -> Any:
        """A tidy pandas frame, with one row per member and element."""
        import pandas

        size = self.structure.size
        name, members = ("member", np.arange(len(self))) if self.groups is None else ("group", self.groups)
        keys = {
            name: np.repeat(members, size),
            "parameter": np.tile(np.array(self.structure.labels, object), len(self)),
        }
        columns = {key: values.ravel() for key, values in self._columns(level).items()}
        return pandas.DataFrame(keys | columns | {"status": np.repeat(self.status.astype(object), size)})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PathFit(BatchFit):
    """One member for each of the `values` of the hyperparameter `over`."""

    over: str
    values: np.ndarray

    def summary(self, level: float = 0.95) -> Summary:
        """A dozen of the values, with the fit at each."""
        rows = [[self.over, "non-zero", "log-likelihood", "log-posterior", ""]]
        for i in spaced(len(self)):
            counted = np.count_nonzero(self.elements.values[i, self.elements.estimated])
            measures = (f"{values[i]:.4f}" for values in (self.log_likelihood, self.log_posterior))
            rows.append(
                [number(self.values[i], 5), str(counted), *measures, "" if self.converged[i] else self.status[i]]
            )
        heading = f"Path over {self.over}: {len(self):,} values, {self.converged.sum():,} converged"
        return Summary([heading], rows, [self.trouble()])

    def plot(self, names: str | Sequence[str] | None = None, **options: Any) -> Any:
        """The coefficients along the path, by `jp.plots.path`."""
        return plots.path(self, names, **options)

    def to_frame(self, level: float = 0.95) -> Any:
        frame = super().to_frame(level)
        frame.insert(1, "value", np.repeat(self.values, self.structure.size))
        return frame
