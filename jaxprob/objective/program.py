"""The loss as a pure JAX function of the coordinates, and its derivatives."""

import copy
import functools
from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.parameters.layout import Layout
from jaxprob.tracing.graph import Node, Slot
from jaxprob.tracing.kinks import find_kinks, rounded, spreads
from jaxprob.tracing.trace import Trace

_TANGENT_BUDGET = 2**23  # elements in the largest array that one batch of Hessian columns may make


class Inputs(NamedTuple):
    """All that the loss reads besides the coordinates. None of it is compiled in."""

    held: Any
    entries: tuple[Any, ...]
    constants: tuple[Any, ...]
    prior_constants: tuple[Any, ...]
    weights: Any | None
    scalars: Any  # the share of the prior that goes with these rows, and the total weight of all rows
    widths: Any | None = None  # over which to round off the kinks of the likelihood, then of the prior


class Derivatives(NamedTuple):
    value: Array
    extra: Any
    gradient: Any
    product: Callable[[Any], Any]  # multiplies a tangent by the Hessian


class Program:
    """loss = -(sum of weighted log-likelihoods + share * log-prior), for rows of one traced shape."""

    def __init__(self, layout: Layout, likelihood: Trace, prior: Trace | None) -> None:
        self.layout, self.likelihood, self.prior = layout, likelihood, prior

    @functools.cached_property
    def key(self) -> Hashable:
        return self.layout.key, self.likelihood.key, self.prior and self.prior.key

    @property
    def estimated(self) -> list[Slot]:
        """The slots of the leaves that depend on the coordinates."""
        return self.estimated_in(self.likelihood)

    def estimated_in(self, traced: Trace) -> list[Slot]:
        return [slot for slot, place in zip(traced.leaves, self.layout.places, strict=True) if place.held is not None]

    @functools.cached_property
    def kinks(self) -> list[list[Node]]:
        """Those of the likelihood, and those of the prior."""
        return [find_kinks(t.graph, self.estimated_in(t)) if t else [] for t in (self.likelihood, self.prior)]

    @functools.cached_property
    def largest_value(self) -> int:
        """Elements in the largest array that depends on the parameters."""
        graph = self.likelihood.graph
        return max((prod(graph.shape(slot)) for slot in graph.downstream(self.estimated)), default=1)

    def without_constants(self) -> "Program":
        """This program without the values of captured arrays, which are inputs, so that a cache may keep it."""
        likelihood, prior = (trace and copy.copy(trace) for trace in (self.likelihood, self.prior))
        for trace in filter(None, (likelihood, prior)):
            trace.graph = copy.copy(trace.graph)
            trace.graph.constants = dict.fromkeys(trace.graph.constants)
        return Program(self.layout, cast(Trace, likelihood), prior)

    def known(self, x: Array, inputs: Inputs) -> dict[Slot, Any]:
        known = self.likelihood.known(self.layout.to_leaves(jnp, x, inputs.held), inputs.entries, inputs.constants)
        if inputs.widths is None:
            return known
        return rounded(self.likelihood.graph, self.kinks[0], known, inputs.widths[: len(self.kinks[0])])

    def penalty(self, x: Array, inputs: Inputs) -> Array:
        """The part of the loss that no row contributes."""
        total = inputs.scalars[1] * self.layout.gauge(jnp, x)
        if self.prior is not None:
            known = self.prior.known(self.layout.to_leaves(jnp, x, inputs.held), (), inputs.prior_constants)
            if inputs.widths is not None:
                known = rounded(self.prior.graph, self.kinks[1], known, inputs.widths[len(self.kinks[0]) :])
            total -= jnp.sum(self.prior.graph.evaluate(known)[0])
        return inputs.scalars[0] * total

    def jumps(self, x: Array, offsets: Array, inputs: Inputs) -> Array:
        """Half the jump in the penalty's slope between `offsets` and their negatives, where those are not zero."""

        def slope(side: int) -> Array:
            point = jnp.where(offsets != 0, side * offsets, x)
            return jnp.asarray(self.gradient(lambda at: (self.penalty(at, inputs), None), point)[0])

        return jnp.where(offsets != 0, (slope(1) - slope(-1)) * jnp.sign(offsets) / (2 * inputs.scalars[0]), 0.0)

    def spreads_kernel(self, x: Array, inputs: Inputs) -> Array:
        """The typical distance from each kink of its argument."""
        found = spreads(self.likelihood.graph, self.kinks[0], self.known(x, inputs))
        if self.prior is not None:
            known = self.prior.known(self.layout.to_leaves(jnp, x, inputs.held), (), inputs.prior_constants)
            found += spreads(self.prior.graph, self.kinks[1], known)
        return pack(*found)

    def loss(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        """The loss, and the log-likelihood within it."""
        log_likelihood = weigh(self.likelihood.graph.evaluate(self.known(x, inputs))[0], inputs.weights).sum()
        return self.penalty(x, inputs) - log_likelihood, log_likelihood

    @functools.cached_property
    def operations(self) -> set[str]:
        """The names of the operations in the likelihood and the prior, at any depth."""
        return {node.name for trace in (self.likelihood, self.prior) if trace for node in trace.graph.walk()}

    def gradient(self, function: Callable[[Any], tuple[Array, Any]], at: Any) -> tuple[Any, tuple[Array, Any]]:
        """The gradient of a function that returns (value, extra), then those two."""

        def twice(point: Any) -> tuple[Array, tuple[Array, Any]]:
            value, extra = function(point)
            return value, (value, extra)

        # Reverse mode cannot pass through a while loop, unless a custom rule hides it.
        has_loop = "while" in self.operations and any(
            trace.graph.exposes("while", trace.leaves) for trace in (self.likelihood, self.prior) if trace
        )
        return (jax.jacfwd if has_loop else jax.grad)(twice, has_aux=True)(at)

    def differentiate(self, function: Callable[[Any], tuple[Array, Any]], at: Any) -> Derivatives:
        """First and second derivatives of a function that returns (value, extra)."""
        first: Any = functools.partial(self.gradient, function)
        if "custom_vjp_call" in self.operations:  # which forward mode cannot pass through
            gradient, pull, (value, extra) = cast(Any, jax.vjp)(first, at, has_aux=True)
            return Derivatives(value, extra, gradient, lambda tangent: pull(tangent)[0])
        gradient, product, (value, extra) = jax.linearize(first, at, has_aux=True)
        return Derivatives(value, extra, gradient, product)

    def influence_kernel(self, x: Array, directions: Array, inputs: Inputs) -> Array:
        """The slope of each row's log-likelihood along each row of `directions`, as (rows, directions)."""

        def rows(point: Array) -> Array:
            return weigh(self.likelihood.graph.evaluate(self.known(point, inputs))[0], None)

        if "custom_vjp_call" in self.operations:
            values, pull = jax.vjp(rows, x)
            push = jax.vjp(lambda cotangent: pull(cotangent)[0], values)[1]
            return jnp.asarray(map_tangents(lambda tangent: push(tangent)[0], directions, self.largest_value).T)
        return jnp.asarray(map_tangents(jax.linearize(rows, x)[1], directions, self.largest_value).T)

    def value_kernel(self, x: Array, inputs: Inputs) -> Array:
        """With NaN in place of the gradient."""
        return pack(*self.loss(x, inputs), jnp.full_like(x, jnp.nan))

    def gradient_kernel(self, x: Array, inputs: Inputs) -> Array:
        gradient, (value, log_likelihood) = self.gradient(lambda point: self.loss(point, inputs), x)
        return pack(value, log_likelihood, gradient)

    def curvature_kernel(self, x: Array, directions: Array, inputs: Inputs) -> Array:
        """Also the Hessian times each row of `directions`."""
        if len(directions) * self.largest_value <= _TANGENT_BUDGET and "custom_vjp_call" not in self.operations:
            # With one batch of tangents there is nothing to reuse, and this is much quicker to trace.
            first = functools.partial(self.gradient, lambda point: self.loss(point, inputs))
            along = jax.vmap(lambda move: jax.jvp(first, (x,), (move,), has_aux=True), out_axes=(None, 0, None))
            gradient, products, (value, log_likelihood) = along(directions)
            return pack(value, log_likelihood, gradient, products)
        value, log_likelihood, gradient, product = self.differentiate(lambda point: self.loss(point, inputs), x)
        return pack(value, log_likelihood, gradient, map_tangents(product, directions, self.largest_value))


def weigh(rows: Any, weights: Array | None) -> Array:
    """A likelihood's values as a vector, times their weights. A row of weight 0 counts as 0, whatever its value."""
    rows = jnp.asarray(rows, float).ravel()
    return jnp.asarray(rows if weights is None else weights * jnp.where(weights > 0, rows, 0.0))


def map_tangents(product: Callable[[Array], Any], tangents: Array, largest_value: int) -> Any:
    """`product` of each row of `tangents`, as many at a time as memory allows."""
    count = len(tangents)
    batches = -(-count // max(1, _TANGENT_BUDGET // max(largest_value, 1)))
    if batches <= 1:
        return jax.vmap(product)(tangents)
    padded = jnp.pad(tangents, ((0, -count % batches), (0, 0)))  # equal batches compile once
    results = jax.lax.map(jax.vmap(product), padded.reshape(batches, -1, tangents.shape[1]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:count], results)


def pack(*parts: Array) -> Array:
    """One vector, since each array that leaves a kernel costs as much as a small kernel."""
    return jnp.concatenate([jnp.ravel(part) for part in parts])
