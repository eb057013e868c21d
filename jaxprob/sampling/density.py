"""A problem's log posterior density in unconstrained coordinates: as JAX code, and as a loss for the solvers."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, map_tangents, pack
from jaxprob.sampling.coordinates import Anchors, Coordinates
from jaxprob.sampling.frames import Frame

_QUICK_WORK = 200_000  # tangent elements below which a search is too short to repay optimised code


class Given(NamedTuple):
    """All that the density reads besides the point."""

    inputs: Inputs
    anchors: Anchors


class Density:
    """Its methods on NumPy arrays are those of a solver's `Loss`: they give minus the log density."""

    hessian_cost = 1.0

    def __init__(self, problem: Problem) -> None:
        self.problem, self.program, self.coordinates = problem, problem.program, Coordinates(problem.layout)
        self.size, self.dtype, self.eps = self.coordinates.size, problem.dtype, float(np.finfo(problem.dtype).eps)
        self.given = Given(place(problem.whole()), jax.tree.map(to_working, self.coordinates.anchors))
        self.is_serial = runtime.needs_serial(self.program.operations)

    def compile(self, name: Hashable, function: Callable[..., Any], *arguments: Any, effort: str = "lean") -> Any:
        """`function(*arguments, given)` compiled, as a function of arguments like these."""
        key = "sample", name, self.program.key, self.coordinates.key
        executable = runtime.compiled(key, function, *self._working(arguments), self.given, effort=effort)
        return lambda *values: executable(*self._working(values), self.given)

    def _working(self, arguments: Any) -> Any:
        return jax.tree.map(lambda a: np.asarray(a, self.dtype).view() if a.dtype.kind == "f" else a, arguments)

    def _loss(self, z: Array, given: Given) -> tuple[Array, None]:
        x, log_jacobian = self.coordinates.constrain(jnp, z, given.anchors)
        return self.program.loss(x, given.inputs)[0] - log_jacobian - self.coordinates.log_jacobian(jnp, x), None

    def in_frame(self, frame: Frame, given: Given) -> Callable[[Array], Array]:
        """The log density as a JAX function of y. It is -inf wherever it or its gradient is not finite."""

        def both(y: Array) -> tuple[Array, Array]:
            gradient, (loss, _) = self.program.gradient(lambda z: self._loss(z, given), frame.locate(y))
            is_finite = jnp.isfinite(loss + gradient.sum())
            return jnp.where(is_finite, -loss, -jnp.inf), jnp.where(is_finite, -frame.pull(gradient), 0.0)

        # blackjax differentiates in reverse, which a likelihood with a while loop does not allow.
        log_density = jax.custom_vjp(lambda y: both(y)[0])
        log_density.defvjp(both, lambda gradient, cotangent: (cotangent * gradient,))
        return log_density

    @functools.cached_property
    def gradient_kernel(self) -> Any:
        def kernel(z: Array, given: Given) -> Array:
            gradient, (value, _) = self.program.gradient(lambda at: self._loss(at, given), z)
            return pack(value, gradient)

        return self.compile("gradient", kernel, np.zeros(self.size), effort=self._effort(16))

    @functools.cached_property
    def curvature_kernel(self) -> Any:
        def kernel(z: Array, directions: Array, given: Given) -> Array:
            value, _, gradient, product = self.program.differentiate(lambda at: self._loss(at, given), z)
            return pack(value, gradient, map_tangents(product, directions, self.program.largest_value))

        arguments = np.zeros(self.size), np.eye(self.size)
        return self.compile("curvature", kernel, *arguments, effort=self._effort(self.size))

    def _effort(self, tangents: int) -> str:
        return "least" if self.program.largest_value * tangents < _QUICK_WORK else "lean"

    def gradient(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        packed = np.array(self.gradient_kernel(z), float)
        return float(packed[0]), packed[1:]

    def value(self, z: np.ndarray) -> float:
        return self.gradient(z)[0]

    def log_density(self, z: np.ndarray) -> float:
        """As `in_frame` gives it."""
        value, gradient = self.gradient(z)
        return -value if np.isfinite(value + gradient.sum()) else -np.inf

    def curvature(self, z: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        directions = np.zeros((self.size, self.size))
        directions[: basis.shape[1]] = basis.T
        packed = np.array(self.curvature_kernel(z, directions), float)
        products = packed[1 + self.size :].reshape(self.size, self.size)
        return float(packed[0]), packed[1 : 1 + self.size], products[: basis.shape[1]].T

    def hessian(self, z: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return self.curvature(z, np.eye(self.size))

    def product(self, z: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self.curvature(z, direction[:, None])[2][:, 0]

    def sample(self) -> None:
        """There is no cheaper estimate from a sample of the rows."""
