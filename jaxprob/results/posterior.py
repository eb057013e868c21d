"""The result of sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob import plots
from jaxprob.errors import name_some, require_count
from jaxprob.extras import require
from jaxprob.parameters.structure import Structure
from jaxprob.results.fit import normal_quantile
from jaxprob.results.summary import Summarised, Summary, element_rows, number, tails

_TITLES = {"nuts": "Posterior by NUTS", "laplace": "Laplace approximation", "vi": "Variational approximation"}


class Mixing(NamedTuple):
    """One value per element."""

    rhat: np.ndarray
    ess: np.ndarray
    ess_tail: np.ndarray
    mcse: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Posterior(Summarised):
    """Draws from a posterior, and whether to believe them. All arrays are NumPy, on the user's scale.

    Attributes:
        method: "nuts", "laplace" or "vi".
        description: how the draws were made.
        message: what is wrong with them, as in the call's warning; "" if nothing was found.
        stats: arrays of shape (chains, draws). "lp" is the log density in unconstrained coordinates, up to a constant.
            NUTS adds "diverging", "tree_depth", "n_steps", "acceptance_rate", "energy" and "step_size"; an
            approximation adds "log_ratio", the log importance ratio.
        pareto_k: the tail shape of an approximation's importance ratios, which is poor above 0.7. None for NUTS.
        n_obs, dropped, classes: as in a `Fit`.
    """

    structure: Structure
    values: np.ndarray  # (chains, draws, elements), in float64 so that constraints hold to rounding
    held: np.ndarray  # marks the elements that were not sampled
    dtype: np.dtype
    mixing: Mixing
    method: str
    description: str
    message: str
    stats: dict[str, np.ndarray]
    pareto_k: float | None
    n_obs: float
    dropped: np.ndarray
    classes: np.ndarray | None
    predictive: Any  # evaluates the model's functions at the draws; it refers to the data

    @cached_property
    def draws(self) -> dict[str, Any]:
        """Arrays of shape (chains, draws, ...), in declared order. Held values are included."""
        return self.structure.unflatten(self.values.astype(self.dtype))

    @property
    def mean(self) -> dict[str, Any]:
        """The mean of the draws, over all chains."""
        return self.structure.unflatten(self._moments[0].astype(self.dtype))

    @property
    def sd(self) -> dict[str, Any]:
        """The standard deviation of the draws, over all chains."""
        return self.structure.unflatten(self._moments[1].astype(self.dtype))

    @property
    def rhat(self) -> dict[str, Any]:
        """Rank-normalised split R-hat, which should be below 1.01. Like the next three, it is NaN for a held value."""
        return self.structure.unflatten(self.mixing.rhat.copy())

    @property
    def ess(self) -> dict[str, Any]:
        """The bulk effective sample size, over all chains."""
        return self.structure.unflatten(self.mixing.ess.copy())

    @property
    def ess_tail(self) -> dict[str, Any]:
        """The smaller of the effective sample sizes of the 5% and 95% quantiles."""
        return self.structure.unflatten(self.mixing.ess_tail.copy())

    @property
    def mcse(self) -> dict[str, Any]:
        """The Monte Carlo standard error of `mean`."""
        return self.structure.unflatten(self.mixing.mcse.copy())

    @property
    def divergences(self) -> int:
        """How many of the kept transitions diverged."""
        return int(np.sum(self.stats.get("diverging", 0)))

    def interval(self, level: float = 0.95) -> dict[str, Any]:
        """Central credible intervals, with a last axis of (lower, upper)."""
        return self.structure.unflatten(self._ends(level), axis=0)

    def derive(self, fn: Callable[[Any], Any], *, thin: int = 1) -> Any:
        """`fn(params)` at each draw, with leading axes (chains, draws). `thin=10` takes every tenth draw."""
        return self._at_draws(self.predictive.derive, thin, fn)

    def predict(self, data: Any = None, *, thin: int = 1) -> Any:
        """The model's `predict` function at each draw, as (chains, draws, ...); by default on the fitted rows."""
        return self._at_draws(self.predictive.predict, thin, data)

    def simulate(self, data: Any = None, *, seed: int = 0, thin: int = 1) -> dict[str, Any]:
        """Posterior predictive draws: the entries of the model's `simulate` at each draw, as (chains, draws, ...)."""
        return dict(self._at_draws(self.predictive.simulate, thin, data, seed))

    def log_likelihood(self, data: Any = None, *, thin: int = 1) -> np.ndarray:
        """Each row's log-likelihood at each draw, as (chains, draws, rows). Fitted rows are times their weights."""
        return np.asarray(self._at_draws(self.predictive.log_likelihood, thin, data))

    def _at_draws(self, function: Callable[..., Any], thin: int, *arguments: Any) -> Any:
        require_count("thin", thin)
        values = self.values[:, ::thin]
        results = function(values.reshape(-1, values.shape[-1]), *arguments)
        return jax.tree.map(lambda result: result.reshape(*values.shape[:2], *result.shape[1:]), results)

    def plot(self, names: str | Sequence[str] | None = None, **options: Any) -> Any:
        """Each chain's draws in order, by `jp.plots.traces`."""
        return plots.traces(self, names, **options)

    def to_arviz(self, data: Any = None, *, log_likelihood: bool = True) -> Any:
        """The draws of all that was sampled, `stats`, and the pointwise log-likelihood that `arviz.loo` needs.

        That is left out if the likelihood returns a total. Pass `data` only to a posterior that has been unpickled.
        The result is an `InferenceData` before ArviZ 1.0, and a `DataTree` from then on.
        """
        arviz = require("arviz")
        groups: dict[str, Any] = {"posterior": {}, "sample_stats": self.stats}
        dims: dict[str, list[str]] = {}
        coords: dict[str, list[str]] = {}
        for leaf, draws in zip(self.structure.leaves, self.structure.split(self.values), strict=True):
            if not self.held[leaf.elements].all():
                groups["posterior"][leaf.path] = draws.astype(self.dtype)
                dims[leaf.path] = [f"{leaf.path}_dim_{axis}" for axis in range(len(leaf.spec.shape))]
                coords |= {dim: list(at) for dim, at in zip(dims[leaf.path], leaf.spec.labels, strict=True) if at}
        if log_likelihood and self.predictive.has_rows:
            groups["log_likelihood"] = {"rows": self.log_likelihood(data)}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, dims=dims, coords=coords)
        return arviz.from_dict(groups, dims=dims, coords=coords)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # the draws of an improper posterior may overflow
            mean, sd = self.values.mean(axis=(0, 1)), self.values.std(axis=(0, 1), ddof=1)
        return np.where(self.held, self.values[0, 0], mean), np.where(self.held, 0.0, sd)

    def _ends(self, level: float) -> np.ndarray:
        normal_quantile(level)  # which checks it
        with np.errstate(all="ignore"):
            ends = np.quantile(self.values, [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))
        return np.asarray(np.where(self.held, self.values[0, 0], ends).T)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        (mean, sd), (lower, upper) = self._moments, self._ends(level).T
        return {"mean": mean, "sd": sd, "lower": lower, "upper": upper, **self.mixing._asdict()}

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row per element, indexed by label."""
        import pandas

        return pandas.DataFrame(self._columns(level), index=pandas.Index(self.structure.labels, name="parameter"))

    def summary(self, level: float = 0.95) -> Summary:
        """A table to read. An approximation's draws are independent, so it shows its Pareto k, not R-hat and ESS."""
        columns, (chains, draws, _), is_chain = self._columns(level), self.values.shape, self.pareto_k is None

        def cells(i: int) -> list[str]:
            if self.held[i]:
                return [number(columns["mean"][i], 4), *[""] * (len(header) - 3), "fixed"]
            numbers = [number(columns[name][i], 4) for name in ("mean", "sd", "lower", "upper")]
            rhat, ess, tail, _ = (column[i] for column in self.mixing)
            return numbers + [f"{rhat:.3f}", f"{ess:.0f}", f"{tail:.0f}"] * is_chain

        header = ["", "mean", "sd", *tails(level), *["R-hat", "bulk ESS", "tail ESS"] * is_chain, ""]
        facts = [f"{self.n_obs:,.10g} observations"] if self.n_obs else []
        facts += [f"{chains} chain{'s' * (chains != 1)} of {draws:,} draws"]
        facts += [
            f"{self.divergences:,} divergence{'s' * (self.divergences != 1)}"
            if is_chain
            else f"Pareto k {self.pareto_k:.2f}"
        ]
        title = _TITLES[self.method] + (": not reliable" if self.message else "")
        notes = [self.message, self.description]
        if len(self.dropped):
            notes.append(f"Rows dropped for missing values: {name_some(self.dropped)}.")
        return Summary([title, ", ".join(facts)], [header, *element_rows(self.structure, cells)], notes)
