"""Starting and held values that differ by member of a batch, or that are JAX tracers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxprob.errors import InputError
from jaxprob.parameters.domains import Array
from jaxprob.parameters.layout import Layout, list_changes


class Coupled(Exception):
    """A varying value belongs to a simplex, an ordered vector or a matrix, whose coordinates need more than a copy."""


def override(
    xp: Any,
    layout: Layout,
    init: Mapping[str, Any],
    fixed: Mapping[str, Any],
    leading: tuple[int, ...],
    unwrap: Callable[[Any], Array | None],
) -> tuple[Array, Array]:
    """`layout.start` and `layout.held` with the varying values written in, and `leading` axes in front.

    `unwrap` gives the array of a varying value, and None for one that `layout` was built with.
    """
    parts = [(layout.held if held is None else layout.start)[span] for _, span, held in layout.places]
    varies = set()
    for argument, given in (("init", init), ("fixed", fixed)):
        for key, i, element, value in list_changes(layout.structure, argument, given):
            leaf, _, held = layout.places[i]
            array, shape = unwrap(value), leaf.spec.shape if element is None else ()
            if array is None and i not in varies:
                continue
            if not leaf.spec.domain.elementwise and (held is not None or element is not None):
                raise Coupled(f"{argument}[{key!r}]")
            varies.add(i)
            axes = () if array is None else leading
            array = np.asarray(value, float) if array is None else array
            if array.shape[len(axes) :] not in (shape, ()) and array.size != np.prod(axes + shape):
                raise InputError(f"{argument}[{key!r}] has shape {array.shape}, but must have shape {axes + shape}.")
            chosen = np.ones(leaf.spec.shape, bool) if element is None else np.zeros(leaf.spec.shape, bool)
            chosen[element or ...] = True
            chosen = chosen.ravel() & (~held if argument == "init" and held is not None else True)
            parts[i] = xp.where(chosen, array.reshape(*axes, -1), parts[i])

    def join(is_held: bool) -> Array:
        chosen = [part for part, place in zip(parts, layout.places, strict=True) if (place.held is None) == is_held]
        axes = np.broadcast_shapes(*(part.shape[:-1] for part in chosen))
        joined = xp.concatenate(
            [xp.broadcast_to(part, (*axes, part.shape[-1])) for part in [np.zeros(0), *chosen]], axis=-1
        )
        return xp.broadcast_to(joined, (*leading, joined.shape[-1]))

    return join(is_held=False), join(is_held=True)
