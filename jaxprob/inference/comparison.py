"""Comparing fits to the same rows: likelihood-ratio tests, and a table by AIC and BIC."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.objective.problem import FLAT
from jaxprob.results.elements import AT_BOUND
from jaxprob.results.fit import Fit
from jaxprob.results.summary import Summary, cut_short, number, probability

_SLACK = 1e-6  # by which rounding may put the restricted fit above the full one


class LikelihoodRatio(NamedTuple):
    """Numbers, or arrays for batches. A pair in which either fit failed has NaN.

    Attributes:
        statistic: twice the gain in log-likelihood.
        df: how many more parameters the full fit has.
        pvalue: the chi-square's upper tail at `statistic`.
    """

    statistic: Any
    df: Any
    pvalue: Any

    def summary(self) -> Summary:
        statistic, df, pvalue = np.broadcast_arrays(*map(np.atleast_1d, self))
        is_batch, valid = np.ndim(self.pvalue) > 0, pvalue[~np.isnan(pvalue)]

        def row(i: int) -> list[str]:
            return [str(i) * is_batch, number(statistic[i], 6), str(df[i]), probability(pvalue[i])]

        rows = [["", "statistic", "df", "p-value", ""], *cut_short(range(len(pvalue)), row, 10)]
        if not is_batch:
            return Summary(["Likelihood-ratio test"], rows)
        heading = f"Likelihood-ratio tests: {len(pvalue):,} pairs of fits, {len(valid):,} with a p-value"
        return Summary([heading], rows, [f"{(valid < 0.05).sum():,} of the {len(valid):,} p-values are below 0.05."])

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def lr_test(restricted: Fit, full: Fit) -> LikelihoodRatio:
    """Test a model against a larger one that contains it: twice the gain in log-likelihood, against a chi-square.

    Where the restriction puts a parameter on a bound of the full model, as a variance of 0 does, the p-value is
    conservative. Either fit may be a batch.
    """
    from scipy.special import chdtrc

    fits = {"restricted": restricted, "full": full}
    _require_comparable(fits)
    for name, fit in fits.items():
        if fit.cov in ("sandwich", "clustered"):
            raise InputError(
                f"The {name} fit has sandwich errors, under which the ratio is no chi-square. Use its p-values."
            )
        if np.ndim(fit.status) == 0 and fit.status not in ("converged", "unbounded"):
            raise InputError(f"The {name} fit did not reach a maximum. {fit.message}")
    df, gain = (
        np.asarray(full.n_params - restricted.n_params),
        np.asarray(_maximum(full) - _maximum(restricted)),
    )
    if (df <= 0).all():
        raise InputError(
            f"The full fit needs more parameters than the restricted one, but has {abs(df).max()} fewer. Swap them?"
        )
    if gain.ndim == 0 and gain < -_SLACK:
        raise InputError(
            "The restricted fit is the better one, so it is not a special case of the full one, or that is a local "
            "maximum."
        )
    is_valid = (df > 0) & (gain >= -_SLACK)
    for fit in fits.values():
        is_valid = is_valid & np.isin(fit.status, ("converged", "unbounded"))
    statistic = np.where(is_valid, 2 * np.maximum(gain, 0), np.nan)
    return LikelihoodRatio(statistic[()], df[()], chdtrc(df, statistic)[()])


class Comparison(NamedTuple):
    """Fits in order of their AIC. `names`, `n_params`, `log_likelihood`, `aic` and `bic` have one item per fit."""

    names: list[str]
    n_params: np.ndarray
    log_likelihood: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    notes: list[str]

    @property
    def weights(self) -> np.ndarray:
        """Akaike weights: exp(-AIC / 2), scaled to sum to 1."""
        odds = np.exp((self.aic[0] - self.aic) / 2)
        return np.asarray(odds / odds.sum())

    def to_frame(self) -> Any:
        import pandas

        return pandas.DataFrame({**self._asdict(), "weight": self.weights}).set_index("names")

    def summary(self) -> Summary:
        rows = [["", "parameters", "log-likelihood", "AIC", "above best", "weight", "BIC", "above best", ""]]
        for i, name in enumerate(self.names):
            numbers = self.aic[i], self.aic[i] - self.aic[0], self.weights[i], self.bic[i], self.bic[i] - self.bic.min()
            rows.append(
                [name, str(self.n_params[i]), *(f"{v:.2f}" for v in (self.log_likelihood[i], *numbers)), self.notes[i]]
            )
        return Summary(rows=rows)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def compare(fits: Mapping[str, Fit] | list[Fit] | None = None, /, **named: Fit) -> Comparison:
    """A table of maximum-likelihood fits by AIC and BIC: `jp.compare(small=a, large=b)`, or a dict or list of them."""
    given = {**(fits if isinstance(fits, Mapping) else {f"fit {i}": fit for i, fit in enumerate(fits or [])}), **named}
    _require_comparable(given)
    if not given or any(np.ndim(fit.status) for fit in given.values()):
        raise InputError("compare takes one or more single fits. A batch has its own aic and bic, as arrays.")
    names = sorted(given, key=lambda name: np.nan_to_num(given[name].aic, nan=np.inf))
    ordered = [given[name] for name in names]
    columns: Any = np.array([(fit.n_params, _maximum(fit), fit.aic, fit.bic) for fit in ordered]).T
    notes = [
        "on a bound" * bool((fit.elements.flags == AT_BOUND).any()) if fit.converged else fit.status for fit in ordered
    ]
    return Comparison([str(name) for name in names], columns[0].astype(int), columns[1], columns[2], columns[3], notes)


def _maximum(fit: Fit) -> Any:
    return fit.log_likelihood if fit.log_marginal_likelihood is None else fit.log_marginal_likelihood


def _require_comparable(fits: Mapping[str, Fit]) -> None:
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise InputError(f"{name} must be a Fit, not a {type(fit).__name__}.")
        if fit.estimator == "MAP" and np.any(fit.log_posterior != fit.log_likelihood):
            raise InputError(
                f"{name} is a MAP fit, whose likelihood is not at its maximum. Use mle_estimate, or cross_validate."
            )
    for (name, fit), (other_name, other) in zip(list(fits.items())[:-1], list(fits.items())[1:], strict=True):
        if len({np.shape(fit.status), np.shape(other.status)} - {()}) > 1:
            raise InputError(f"{name} and {other_name} are batches of different sizes.")
        if fit.rows_key.get(FLAT) != other.rows_key.get(FLAT):
            raise InputError(
                f"{name} and {other_name} do not integrate out the same fixed effects, so their REML criteria cannot "
                f"be compared. Integrate out only the random effects."
            )
        digests = [{digest for key, digest in one.rows_key.items() if key != FLAT} for one in (fit, other)]
        shared = fit.rows_key.keys() & other.rows_key.keys()
        # The outcome, under whatever name, is the one entry that two models of it must share.
        has_outcome = len(digests[0] & digests[1]) > 1 or min(map(len, digests)) == 1
        differs = any(fit.rows_key[key] != other.rows_key[key] for key in shared & {"y", "<weights>"})
        if (
            not np.allclose(fit.n_obs, other.n_obs)
            or not np.array_equal(fit.dropped, other.dropped)
            or differs
            or not has_outcome
        ):
            raise InputError(
                f"{name} and {other_name} were not fitted to the same rows, so their likelihoods cannot be compared."
            )
