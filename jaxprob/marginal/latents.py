"""The integrated parameters as one vector `z` that has no bounds."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.errors import InputError
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box


class Latents:
    """Bounded elements are on a log or logit scale. Held ones have no place in `z`."""

    def __init__(self, layout: Layout, leaves: Sequence[int]) -> None:
        self.leaves = [i for i in leaves if layout.places[i].held is not None]
        self.places = [layout.places[i] for i in self.leaves]
        for leaf, _, _ in self.places:
            if not leaf.spec.domain.elementwise:
                raise InputError(
                    f"{leaf.path!r} cannot be integrated out, since its elements constrain each other. Declare real "
                    "parameters and transform them in the model, or use jp.sample."
                )
        self.free = [np.flatnonzero(~layout.pinned[place.span]) for place in self.places]
        pairs = list(zip(self.places, self.free, strict=True))
        self.elements = np.concatenate([np.zeros(0, int), *(place.leaf.elements.start + at for place, at in pairs)])
        self.coordinates = np.concatenate([np.zeros(0, int), *(place.span.start + at for place, at in pairs)])
        self.box = Box.between(layout.lower[self.coordinates], layout.upper[self.coordinates], np.float64)
        self.start = self.box.to_free(np, self.box.clip(np, layout.start[self.coordinates]))

    @property
    def key(self) -> Hashable:
        masks = [(place.leaf.spec.domain, place.held.any() and place.held.tobytes()) for place in self.places]  # type: ignore[union-attr]
        return tuple(self.leaves), tuple(masks)

    def to_values(self, z: Array, held: Sequence[Array]) -> tuple[list[Array], Array]:
        """The leaves, and the log of the Jacobian of each element that has one. `held` gives the held elements."""
        values, logs, start = [], [jnp.zeros(0)], 0
        for place, free, given in zip(self.places, self.free, held, strict=True):
            value, log = _constrain(z[start : start + len(free)], place.leaf.spec.domain)
            if len(free) < given.size:
                value = jnp.ravel(given).at[free].set(value)
            values.append(value.reshape(given.shape))
            logs, start = logs + log, start + len(free)
        return values, jnp.concatenate(logs)


def _constrain(z: Array, domain: Any) -> tuple[Array, list[Array]]:
    """As `Box.from_free`, with no cost for an element that has no bound."""
    low, high = domain.low, domain.high
    if np.isfinite(low) and np.isfinite(high):
        log = np.log(high - low) + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)
        return low + (high - low) * jax.nn.sigmoid(z), [log]
    if np.isfinite(low):
        return low + jnp.exp(z), [z]
    return (high - jnp.exp(-z), [-z]) if np.isfinite(high) else (z, [])
