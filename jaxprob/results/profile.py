"""The profile of one element."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprob import plots
from jaxprob.results.fit import normal_quantile
from jaxprob.results.summary import Summarised, Summary, number, spaced


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Summarised):
    """The fit with one element held at each of some values, and the rest maximised.

    Attributes:
        log_posterior: the log-likelihood, for an MLE.
        deviance: twice the drop from the maximum, to compare with a chi-square on one degree of freedom.
        label: the element's.
    """

    values: np.ndarray
    log_posterior: np.ndarray
    deviance: np.ndarray
    label: str

    def cutoff(self, level: float = 0.95) -> float:
        """The deviance at the ends of the profile interval."""
        return normal_quantile(level) ** 2

    def summary(self, level: float = 0.95) -> Summary:
        """A dozen of the values, with the fit at each."""
        rows, cutoff = [[self.label, "log-posterior", "deviance", ""]], self.cutoff(level)
        for i in spaced(len(self.values)):
            measures = (f"{values[i]:z.4f}" for values in (self.log_posterior, self.deviance))
            remark = f"inside the {100 * level:g}% interval" if self.deviance[i] <= cutoff else ""
            rows.append([number(self.values[i], 5), *measures, remark])
        return Summary([f"Profile of {self.label}: {len(self.values):,} values"], rows)

    def plot(self, **options: Any) -> Any:
        """The deviance at each value, by `jp.plots.profile`."""
        return plots.profile(self, **options)
