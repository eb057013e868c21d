"""The joint loss in the maximised coordinates `x` and the integrated ones `z`, and the kernels made from it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.errors import InputError
from jaxprob.marginal.latents import Latents
from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, map_tangents, pack, weigh
from jaxprob.solvers.box import Box
from jaxprob.tracing.terms import evaluate_terms, find_terms
from jaxprob.tracing.trace import Trace

_BATCH_ELEMENTS = 2**22  # in the largest array, over all the directions or nodes of one call
_FAR = 1e30  # a scale of the prior that is held at 0 or at infinity means the limit there
_QUICK_WORK = 20_000  # elements below which compiling costs more than unoptimised code does


class Given(NamedTuple):
    inputs: Inputs
    jacobian: Any  # 1, or 0 to leave it out
    basis: Any


class Joint:
    """Minus the log of likelihood times prior, as a density in `z`. The problem's layout holds the integrated leaves.

    Every method is a compiled kernel that takes and returns NumPy.
    """

    def __init__(self, problem: Problem, latents: Latents) -> None:
        self.problem, self.latents, self.program = problem, latents, problem.program
        held = problem.layout.held.copy()
        for i, (leaf, span, mask) in enumerate(problem.layout.places):
            if mask is None and leaf.spec.domain.low == 0 and problem.prior_reads(i):
                held[span] = np.clip(held[span], 1 / _FAR, _FAR)
        self._inputs = place(problem.whole()._replace(held=held))
        self._kernels: dict[Any, Any] = {}
        self._jacobian = np.ones(())
        self.basis: tuple[np.ndarray, np.ndarray] | None = None  # some of `z`, and the columns that they multiply
        self.traces = [trace for trace in (problem.likelihood, problem.prior) if trace is not None]
        varying = [trace.graph.downstream(trace.leaves) for trace in self.traces]
        shapes = [trace.graph.shape(slot) for trace, slots in zip(self.traces, varying, strict=True) for slot in slots]
        self.largest = max(int(np.prod(shape)) for shape in shapes)
        self.batch = max(1, _BATCH_ELEMENTS // self.largest)

    def on_users_scale(self) -> "Joint":
        """The same loss with no Jacobian, so that its mode is that of the density of the parameters themselves."""
        other = copy.copy(self)
        other._jacobian = np.zeros(())
        return other

    def unwhiten(self, rows: np.ndarray) -> np.ndarray:
        """From `z`, or directions in it, to the latents' own coordinates."""
        rows = np.array(rows)
        if self.basis is not None:
            rows[self.basis[0]] = self.basis[1] @ rows[self.basis[0]]
        return rows

    @property
    def log_volume(self) -> float:
        return 0.0 if self.basis is None else float(np.linalg.slogdet(self.basis[1])[1])

    def slots(self, trace: Trace) -> list[int]:
        return [trace.leaves[i] for i in self.latents.leaves]

    def parts(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log-likelihood and the log-prior."""

        def kernel(x: Array, z: Array, given: Given) -> Array:
            return pack(*self._log_densities(self._leaves(x, z, given)[0], given.inputs))

        return self._call("parts", kernel, x, z)

    def generic(self, box: Box, x: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A point nearby with no zeros, at which the loss is not very different whatever the units."""
        random, seeds = np.random.default_rng(0), np.ones((1, len(z)))
        value = self.read(x, z, seeds)[0]
        moves = random.uniform(0.5, 1, len(x)), random.uniform(0.5, 1, len(z)) * random.choice([-1, 1], len(z))
        for size in 30.0 ** -np.arange(1, 12):
            point = box.from_free(np, box.to_free(np, x) + size * moves[0])[0], z + size * moves[1]
            if abs(self.read(*point, seeds)[0] - value) < 0.1 * (self.problem.n_obs + len(z)):
                break
        return point

    def along(self, x: np.ndarray, z: np.ndarray, direction: np.ndarray, part: int) -> np.ndarray:
        """The slope and the curvature along a direction of the log-likelihood (part 0) or the log-prior (1)."""

        def kernel(x: Array, z: Array, given: Given, direction: Array) -> Array:
            def density(z: Array) -> tuple[Array, None]:
                return self._log_densities(self._leaves(x, z, given)[0], given.inputs)[part], None

            found = self.program.differentiate(density, z)
            return pack(found.gradient @ direction, found.product(direction) @ direction)

        return self._call(f"along {part}", kernel, x, z, direction)

    def read(self, x: np.ndarray, z: np.ndarray, seeds: Any, pairs: Any = None) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient in `z`, and the readings: the Hessian times each seed, then the terms of `pairs`."""

        def kernel(x: Array, z: Array, given: Given, seeds: Array, pairs: Array | None) -> Array:
            return pack(*self._read(x, z, given, seeds, pairs))

        packed = self._call("read", kernel, x, z, seeds, pairs)
        return float(packed[0]), packed[1 : 1 + len(z)], packed[1 + len(z) :]

    def pull(
        self, x: np.ndarray, z: np.ndarray, seeds: Any, pairs: Any, factors: np.ndarray, share: float
    ) -> np.ndarray:
        """The gradient in (x, z) of `share` of the loss, plus the readings times their factors."""

        def kernel(x: Array, z: Array, given: Given, *more: Any) -> Array:
            seeds, pairs, factors, share = more

            def total(point: tuple[Array, Array]) -> tuple[Array, None]:
                value, _, readings = self._read(*point, given, seeds, pairs)
                return share * value + jnp.sum(factors * readings), None

            return pack(*self.program.gradient(total, (x, z))[0])

        return self._call("pull", kernel, x, z, seeds, pairs, factors, np.array(share))

    def mixed(self, x: np.ndarray, z: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """How the gradient in `x` changes along a direction in `z`."""

        def kernel(x: Array, z: Array, given: Given, direction: Array) -> Array:
            def slope(x: Array) -> tuple[Array, None]:
                if self._has_forward_mode:
                    return jax.jvp(lambda z: self._loss(x, z, given), (z,), (direction,))[1], None
                return jax.grad(self._loss, 1)(x, z, given) @ direction, None

            return jnp.asarray(self.program.gradient(slope, x)[0])

        return self._call("mixed", kernel, x, z, direction)

    def outer(self, x: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradient and Hessian in `x`, and the mixed derivatives as (x, z)."""

        def kernel(x: Array, z: Array, given: Given) -> Array:
            found = self.program.differentiate(lambda point: (self._loss(point[0], point[1], given), None), (x, z))
            rows = map_tangents(lambda move: pack(*found.product((move, 0 * z))), jnp.eye(len(x)), 4 * self.largest)
            return pack(found.gradient[0], rows)

        gradient, rows = np.split(self._call("outer", kernel, x, z) if len(x) else x, [len(x)])
        rows = rows.reshape(len(x), len(x) + len(z))
        return gradient, rows[:, : len(x)], rows[:, len(x) :]

    def term_slopes(self, x: np.ndarray, z: np.ndarray, directions: np.ndarray) -> np.ndarray | None:
        """Each term's slope along each direction; None if the model cannot give them."""

        def kernel(x: Array, z: Array, given: Given, directions: Array) -> Array:
            return jax.vmap(jax.linearize(lambda z: self._terms(x, z, given), z)[1])(directions)

        return self._call("term slopes", kernel, x, z, directions) if self._has_forward_mode else None

    def by_block(self, x: np.ndarray, nodes: np.ndarray, blocks: Any, count: int) -> np.ndarray:
        """At each row of `nodes`, the loss of each of `count` blocks, and then the rest. `blocks` is by term."""

        def kernel(x: Array, nodes: Array, given: Given, blocks: Array) -> Array:
            def sums(z: Array) -> Array:
                own = jax.ops.segment_sum(self._terms(x, z, given), blocks, count)
                return pack(own, self._loss(x, z, given) - own.sum())

            return jax.vmap(sums)(nodes)

        return self._call(f"by block {count}", kernel, x, nodes, blocks)

    def pull_blocks(
        self, x: np.ndarray, nodes: np.ndarray, blocks: Any, factors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in `x` and in the nodes of `by_block` times `factors`."""

        def kernel(x: Array, nodes: Array, given: Given, blocks: Array, factors: Array) -> Array:
            def weighted(x: Array, z: Array, factors: Array) -> Array:
                own = jnp.sum((factors - factors[-1])[blocks] * self._terms(x, z, given))
                return own + factors[-1] * self._loss(x, z, given)

            def total(point: tuple[Array, Array]) -> tuple[Array, None]:
                return jax.vmap(weighted, (None, 0, 0))(*point, factors).sum(), None

            return pack(*self.program.gradient(total, (x, nodes))[0])

        packed = self._call("pull blocks", kernel, x, nodes, blocks, factors)
        return packed[: len(x)], packed[len(x) :].reshape(nodes.shape)

    @functools.cached_property
    def _has_forward_mode(self) -> bool:
        return "custom_vjp_call" not in self.program.operations

    def _leaves(self, x: Array, z: Array, given: Given) -> tuple[list[Array], Array]:
        """All the leaves, and the terms of the log of the Jacobian."""
        leaves = self.problem.layout.to_leaves(jnp, x, given.inputs.held)
        if given.basis is not None:
            z = z.at[given.basis[0]].set(given.basis[1] @ z[given.basis[0]])
        values, log_jacobian = self.latents.to_values(z, [leaves[i] for i in self.latents.leaves])
        for i, value in zip(self.latents.leaves, values, strict=True):
            leaves[i] = value
        return leaves, log_jacobian

    def _known(self, leaves: Sequence[Array], inputs: Inputs) -> list[tuple[Trace, Any, Callable[[Any], Array]]]:
        """Each trace, what it is evaluated from, and how its output is added up."""
        likelihood, prior = self.problem.likelihood, self.problem.prior
        known = likelihood.known(leaves, inputs.entries, inputs.constants)
        found: list[Any] = [(likelihood, known, lambda rows: weigh(rows, inputs.weights).sum())]
        if prior is not None:
            found.append((prior, prior.known(leaves, (), inputs.prior_constants), lambda v: weigh(v, None).sum()))
        return found

    def _log_densities(self, leaves: Sequence[Array], inputs: Inputs) -> list[Array]:
        found = [total(trace.graph.evaluate(known)[0]) for trace, known, total in self._known(leaves, inputs)]
        return [*found, jnp.zeros(())][:2]

    def _loss(self, x: Array, z: Array, given: Given) -> Array:
        leaves, log_jacobian = self._leaves(x, z, given)
        gauge = given.inputs.scalars[1] * self.problem.layout.gauge(jnp, x)
        return jnp.asarray(gauge - sum(self._log_densities(leaves, given.inputs)) - given.jacobian * log_jacobian.sum())

    def _terms(self, x: Array, z: Array, given: Given) -> Array:
        """Numbers whose sum is the loss, but for what does not depend on `z`."""
        leaves, log_jacobian = self._leaves(x, z, given)
        terms = [given.jacobian * log_jacobian]
        for trace, known, total in self._known(leaves, given.inputs):
            terms += evaluate_terms(trace.graph, find_terms(trace.graph, self.slots(trace)), known, total)
        return -pack(*terms)

    def _read(self, x: Array, z: Array, given: Given, seeds: Array, pairs: Array | None) -> tuple[Array, Array, Array]:
        def twice(pair: Array) -> Array:
            def slopes(z: Array) -> Array:
                return jnp.asarray(jax.jvp(lambda z: self._terms(x, z, given), (z,), (pair[0],))[1])

            return jnp.asarray(jax.jvp(slopes, (z,), (pair[1],))[1])

        found = self.program.differentiate(lambda z: (self._loss(x, z, given), None), z)
        # A batch of a few scatters is slower than each by itself.
        readings = map(found.product, seeds) if len(seeds) <= 4 else [jax.vmap(found.product)(seeds)]
        return found.value, found.gradient, pack(*readings, *([] if pairs is None else map(twice, pairs)))

    def _call(self, name: str, kernel: Callable[..., Array], x: np.ndarray, z: np.ndarray, *more: Any) -> np.ndarray:
        arguments = to_working(x), to_working(z), Given(self._inputs, self._jacobian, self.basis), *more
        key = name, self.basis is None, z.shape, *(None if part is None else part.shape for part in more)
        if key not in self._kernels:
            is_tiny = self.largest < _QUICK_WORK and not {"scan", "while"} & self.program.operations
            identity = "joint", name, self.program.key, self.latents.key
            try:
                self._kernels[key] = runtime.compiled(
                    identity, kernel, *arguments, effort="least" if is_tiny else "full"
                )
            except (TypeError, ValueError, NotImplementedError) as error:
                if "custom_vjp_call" not in self.program.operations:
                    raise
                raise InputError(
                    "empirical_bayes differentiates the model three times, which this JAX cannot do for its custom_vjp "
                    "rule, as for that of odeint. Solve the equation with fixed steps in lax.scan, or use jp.sample."
                ) from error
        return np.asarray(self._kernels[key](*arguments))
