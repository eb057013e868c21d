"""Simulation and bootstrap studies of estimators, described by a TOML file."""

from jaxprob.experiments.runner import Result, run

__all__ = ["Result", "run"]
