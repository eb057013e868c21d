"""An estimator: a model, a method and the options of its fits."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.estimate import run
from jaxprob.experiments.catalogue import Catalogue, build_solver, solver_settings
from jaxprob.experiments.config import Section
from jaxprob.experiments.sums import Estimates
from jaxprob.fitting.request import Request
from jaxprob.model import Model
from jaxprob.objective import runtime
from jaxprob.results.fit import Fit
from jaxprob.solvers import Newton

_METHODS = ("MLE", "MAP")


@dataclass(frozen=True, eq=False)
class Estimator:
    """`options` are those of `mle_estimate`, and `solver` is the part of the config that their solver came from."""

    name: str
    method: str
    model: Model
    options: dict[str, Any]
    solver: Section | None

    @classmethod
    def read(cls, name: str, section: Section, model: Section, catalogue: Catalogue) -> "Estimator":
        section.allow("method", "model", "prior", "fixed", "init", "solver", "starts", "cov")
        method = section.choice("method", _METHODS, name.upper() if name.upper() in _METHODS else ...)
        prior = section.named("prior") if "prior" in section else None
        built = catalogue.model(section.named("model") if "model" in section else model, prior)
        if method == "MAP" and built.log_prior is None:
            raise InputError(f"{section.place} is a MAP estimate, but has no prior. Set {section.name('prior')}.")
        if method == "MLE" and prior is not None:
            raise InputError(f'{section.place} has a prior, which the MLE ignores. Set method = "MAP".')
        cov = section.choice("cov", ("observed", "sandwich", "none"), "observed")
        solver = section.named("solver") if "solver" in section else None
        options = {key: section.get(key, dict, {}) for key in ("fixed", "init")}
        options |= {"starts": section.count("starts", 1), "cov": None if cov == "none" else cov}
        return cls(name, method, built, options | {"solver": solver and build_solver(solver)}, solver)

    @property
    def axes(self) -> list[str]:
        """The grid's keys that change this estimator."""
        settings = solver_settings(self.solver) if self.solver else []
        return [*(self.model.hyper or {}), *(f"solver.{setting}" for setting in settings)]

    def at(self, point: dict[str, Any]) -> "Estimator":
        """This estimator with a grid point's values, which must be among its `axes`, in place of its own."""
        settings = {key.removeprefix("solver."): value for key, value in point.items() if key.startswith("solver.")}
        hyper = {key: value for key, value in point.items() if not key.startswith("solver.")}
        options = self.options | {"fixed": self.options["fixed"] | hyper}
        if self.solver and settings:
            options["solver"] = build_solver(Section(self.solver.values | settings, "grid.solver"))
        return dataclasses.replace(self, options=options)

    @property
    def is_fixed_length(self) -> bool:
        return self.solver is not None and self.options["solver"].tol is None

    @property
    def is_slow(self) -> bool:
        """Whether a batch of its fits runs one member at a time."""
        is_newton = isinstance(self.options["solver"], Newton | None)
        return not is_newton or self.is_fixed_length or self.options["starts"] > 1

    def succeeded(self, status: Any) -> Any:
        """For a status or an array of them. A run of fixed length is meant to end at its last step."""
        return (status == "converged") | (self.is_fixed_length & (status == "max_steps"))

    def check(self, data: Any) -> None:
        """Raise what a fit to this data would, without fitting."""
        request = Request(self.method, self.model, data, **self.options)
        with runtime.precision(request.dtype):
            if not request.problem().layout.size:
                raise InputError("Every parameter is fixed, so there is nothing to estimate.")

    def fit(self, data: Any, seed: int) -> Fit:
        """With no warning: failures are counted."""
        return run(Request(self.method, self.model, data, seed=seed, **self.options), False)


def gather(fits: Sequence[Fit]) -> Estimates:
    """The estimated elements of some fits or batches."""
    estimated = fits[0].elements.estimated
    arrays = (
        np.vstack([getattr(fit.elements, name) for fit in fits])[:, estimated] for name in ("values", "stderr", "flags")
    )
    return Estimates(fits[0].labels, np.hstack([fit.status for fit in fits]), *arrays)
