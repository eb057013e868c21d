"""The result of a bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprob.errors import InputError, require_choice
from jaxprob.results.batch import BatchFit
from jaxprob.results.elements import FIXED, NOT_IDENTIFIED
from jaxprob.results.fit import Fit, normal_quantile
from jaxprob.results.summary import ESTIMATORS, Summary, element_rows, number, tails


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BootstrapFit(BatchFit):
    """One member per replicate.

    Attributes:
        original: the fit to the data themselves.
        acceleration: BCa's constant for each element.
    """

    original: Fit
    acceleration: np.ndarray

    def confint(
        self, level: float = 0.95, method: str = "percentile", names: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """One "percentile" or "bca" interval per element, from all replicates. "wald" gives each replicate's own."""
        return super().confint(level, method, names)

    def _interval_ends(self, level: float, method: str, wanted: Any = None) -> np.ndarray:
        from scipy.special import ndtr, ndtri

        require_choice("method", method.lower(), ("percentile", "bca", "wald"))
        if method == "wald":
            return super()._interval_ends(level, method, wanted)
        if method != "percentile" and np.isnan(self.acceleration).all():
            raise InputError('BCa needs independent rows and a regular fit to the data. Use method="percentile".')
        reach, ends = normal_quantile(level) * np.array([-1, 1]), np.full((self.structure.size, 2), np.nan)
        for i, estimate in enumerate(self.original.elements.values):
            draws, shares = self._draws(i), ndtr(reach)
            if method != "percentile" and draws.size and (draws != estimate).any():
                bias = ndtri(((draws < estimate).mean() + (draws <= estimate).mean()) / 2)
                with np.errstate(invalid="ignore"):
                    shares = ndtr(bias + (bias + reach) / (1 - self.acceleration[i] * (bias + reach)))
            if draws.size and np.isfinite(shares).all():
                ends[i] = np.quantile(draws, shares, method="linear" if np.isfinite(draws).all() else "nearest")
        return ends

    def _draws(self, element: int) -> np.ndarray:
        """One element's replicates. One that ran off still says on which side it lies; a failed fit says nothing."""
        usable = (self.converged | (self.status == "unbounded")) & (self.elements.flags[:, element] != NOT_IDENTIFIED)
        return np.asarray(self.elements.values[usable, element])

    def summary(self, level: float = 0.95) -> Summary:
        """The original estimates, with the replicates' bias, spread and percentile intervals."""
        ends, original = self._interval_ends(level, "percentile"), self.original.elements

        def cells(i: int) -> list[str]:
            draws, estimate = self._draws(i), number(original.values[i], 6)
            if original.flags[i] == FIXED:
                return [estimate, *[""] * 4, "fixed"]
            with np.errstate(invalid="ignore"):
                spread = [draws.mean() - original.values[i], draws.std(ddof=1), *ends[i]] if len(draws) > 1 else []
            return [estimate, *(number(value, 4) for value in spread)]

        heading = (
            f"{ESTIMATORS[self.estimator]}, bootstrap: {len(self):,} replicates, {self.converged.sum():,} converged"
        )
        header = ["", "estimate", "bias", "std. error", *tails(level), ""]
        return Summary([heading], [header, *element_rows(self.structure, cells)], [self.trouble()])
