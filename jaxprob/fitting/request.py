"""The arguments of a fit, checked."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxprob.data.checks import to_codes, to_weights
from jaxprob.data.parquet import open_data
from jaxprob.data.table import Table
from jaxprob.errors import InputError, require_choice, require_count
from jaxprob.model import Model, require_model
from jaxprob.objective.hosts import Hosts, local_devices
from jaxprob.objective.problem import Problem
from jaxprob.objective.runtime import to_dtype
from jaxprob.solvers import Solver
from jaxprob.solvers.dispatch import MAX_DENSE


@dataclass(frozen=True, eq=False)
class Request:
    estimator: str  # "MLE" or "MAP"
    model: Model
    data: Any = None
    init: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    solver: Solver | None = None
    starts: int = 1
    seed: int = 0
    weights: Any = None
    sampling_weights: Any = None
    cov: str | None = "observed"
    cluster: Any = None
    by: Any = None
    missing: str = "raise"
    dtype: Any = "float64"
    mesh: Any = None
    hosts: Hosts = field(default_factory=Hosts)

    def __post_init__(self) -> None:
        require_model(self.model)
        require_choice("cov", self.cov, ("observed", "sandwich", None))
        require_choice("missing", self.missing, ("raise", "drop"))
        require_count("starts", self.starts)
        require_count("seed", self.seed, least=0)
        if self.solver is not None and not isinstance(self.solver, Solver):
            raise InputError(f"solver must be None or a solver such as jp.solvers.LBFGS(), not {self.solver!r:.80}.")
        object.__setattr__(self, "dtype", to_dtype(self.dtype))
        object.__setattr__(self, "data", open_data(self.data))
        if self.mesh is not None and self.hosts.count == 1:
            object.__setattr__(self, "hosts", Hosts(self.mesh))
        for name in ("init", "fixed"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, {})

    def replace(self, **changes: Any) -> "Request":
        return dataclasses.replace(self, **changes)

    @property
    def covariance(self) -> str | None:
        """The kind of covariance that the arguments call for."""
        if self.cov is not None and self.cluster is not None:
            return "clustered"
        return "sandwich" if self.cov is not None and self.sampling_weights is not None else self.cov

    def problem(self, extras: Mapping[str, np.ndarray] | None = None, is_part: bool = False) -> Problem:
        """Bind the model to the data, which must not be batched. Call it inside `runtime.precision`."""
        if self.hosts.count > 1 and not is_part:
            raise InputError(
                "A mesh over several processes splits the rows of one fit, its profiles or a path. For anything else, "
                "give each process its own share of the work, and a mesh of its local devices."
            )
        table, drop, weights, extras = Table(self.data), self.missing == "drop", self.weights, dict(extras or {})
        factors = []
        if self.sampling_weights is not None:
            extras["sampling_weights"] = to_weights(self.sampling_weights, table, drop, "sampling_weights")
            factors.append(extras["sampling_weights"])
        if self.cluster is not None:
            extras["cluster"] = to_codes(self.cluster, "cluster", table, drop)[1]
        # A row with no id is dropped as one with no weight is.
        factors += [
            np.where(extras[name] < 0, np.nan, 1.0)
            for name in ("cluster", "by")
            if (extras.get(name, 0) < np.array(0)).any()
        ]
        for factor in factors:
            weights = np.ones(len(factor)) if weights is None else to_weights(weights, table, drop)
            if len(weights) != len(factor):
                raise InputError(f"The weights and ids differ in length: {len(weights)} and {len(factor)}.")
            weights = weights * factor
        options = {"init": self.init, "fixed": self.fixed, "weights": weights, "extras": extras}
        problem = Problem(self.model, self.data, use_prior=self.estimator == "MAP", drop_missing=drop, **options)
        problem.devices, problem.hosts = local_devices(self.mesh), self.hosts
        if self.covariance in ("sandwich", "clustered"):
            if problem.layout.size > MAX_DENSE:
                raise InputError(
                    f"A sandwich needs a dense Hessian, for at most {MAX_DENSE:,} parameters, not "
                    f"{problem.layout.size:,}. Pass cov=None, and use jp.bootstrap."
                )
            problem.require_independent("A sandwich covariance")
        if self.covariance == "clustered" and np.ptp(problem.extras["cluster"]) == 0:
            raise InputError("cluster has only one id, but clustered errors need at least two.")
        return problem
