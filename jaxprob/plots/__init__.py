"""Plots of results. Each draws on `ax`, or on a new figure, and returns the matplotlib axes.

They read results by attribute and import none of them, so that a result's `plot` method can call them. matplotlib is
imported at the first plot.
"""

from jaxprob.plots.curves import cross_validation, history, path, profile
from jaxprob.plots.intervals import estimates
from jaxprob.plots.samples import sampling_distribution, traces

__all__ = ["cross_validation", "estimates", "history", "path", "profile", "sampling_distribution", "traces"]
