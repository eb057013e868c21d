"""Coordinates without bounds or redundancy, with the Jacobian of every constraint."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxprob.parameters.domains import Array, Simplex
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box


class Anchors(NamedTuple):
    """The numbers in the map, which are arguments of compiled code."""

    origin: Array  # for each coordinate of the layout: its bound, its held value, or 0
    stretch: Array  # the width between two bounds; -1 for a ceiling alone; else 1


class Coordinates:
    """Maps a point `z`, which may be any real vector, to a layout's coordinates `x`.

    One bound gives a log scale, and two a logit scale. A simplex is broken like a stick, on the logit scale, which
    makes the coordinates of a Dirichlet independent.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        has_floor, has_ceiling = np.isfinite(layout.lower), np.isfinite(layout.upper)
        self._sticks = [
            span.start + np.flatnonzero(~layout.pinned[span])
            for leaf, span, _ in layout.variables
            if isinstance(leaf.spec.domain, Simplex)
        ]
        in_stick, kept = np.zeros(layout.size, bool), ~layout.pinned
        for stick in self._sticks:
            in_stick[stick], kept[stick[-1]] = True, False
        self.kept = np.flatnonzero(kept)  # for each coordinate of z, its place in x
        self.size = len(self.kept)
        self.is_logit = ((has_floor & has_ceiling) | in_stick)[kept]
        self.is_log = (has_floor | has_ceiling)[kept] & ~self.is_logit
        self._groups = [
            np.flatnonzero(mask & ~in_stick[kept])
            for mask in (~self.is_log & ~self.is_logit, self.is_log, self.is_logit)
        ]
        self._breaks = [np.searchsorted(self.kept, stick[:-1]) for stick in self._sticks]
        places = [*(self.kept[group] for group in self._groups), *self._sticks, np.flatnonzero(layout.pinned)]
        self._order = np.argsort(np.concatenate(places))
        bound = np.where(has_floor, layout.lower, np.where(has_ceiling, layout.upper, 0.0))
        stretch = np.where(has_ceiling, np.where(has_floor, layout.upper - layout.lower, -1.0), 1.0)
        self.anchors = Anchors(np.where(layout.pinned, layout.start, bound), stretch)

    @property
    def key(self) -> Hashable:
        """What compiled code knows of this map, beyond the layout's own key."""
        return self.kept.tobytes(), self.is_log.tobytes(), self.is_logit.tobytes()

    def constrain(self, xp: Any, z: Array, anchors: Anchors) -> tuple[Array, Array]:
        """`x`, and log |det dx/dz| up to a constant. `z` may have leading axes."""
        real, logs, logits = (_take(z, group) for group in self._groups)
        parts, total = [real], 0.0
        if logs.shape[-1]:
            parts.append(xp.exp(logs))
            total += logs.sum(axis=-1)
        if logits.shape[-1]:
            log_share = -xp.logaddexp(0.0, -logits)
            parts.append(xp.exp(log_share))
            total += (2 * log_share - logits).sum(axis=-1)
        for breaks in self._breaks:
            shifted = _take(z, breaks) - _even_breaks(len(breaks)).astype(z.dtype)
            zero = xp.zeros_like(shifted[..., :1])
            left = xp.concatenate([zero, -xp.cumsum(xp.logaddexp(0.0, shifted), axis=-1)], axis=-1)
            log_pieces = left + xp.concatenate([-xp.logaddexp(0.0, -shifted), zero], axis=-1)
            parts.append(xp.exp(log_pieces))
            total += log_pieces.sum(axis=-1)
        parts.append(xp.zeros((*z.shape[:-1], np.count_nonzero(self.layout.pinned)), z.dtype))
        return anchors.origin + anchors.stretch * _take(xp.concatenate(parts, axis=-1), self._order), total

    def log_jacobian(self, xp: Any, x: Array) -> Array:
        """The rest of the Jacobian, from one point `x` to the elements that a prior is a density of."""
        return sum(
            leaf.spec.domain.log_jacobian(xp, x[span], held, leaf.spec.shape)
            for leaf, span, held in self.layout.variables
            if held is not None
        )

    def unconstrain(self, box: Box, x: np.ndarray) -> np.ndarray:
        """The point `z` of an `x` in its box. One that is on a bound is first moved off it."""
        free = box.to_free(np, x)
        for stick in self._sticks:
            pieces = np.exp(free[stick])
            free[stick[:-1]] = np.log(pieces[:-1] / np.cumsum(pieces[::-1])[-2::-1]) + _even_breaks(len(stick) - 1)
        return np.asarray(free[self.kept])

    def to_elements(self, z: np.ndarray) -> np.ndarray:
        """Every element on the user's scale, along the last axis."""
        return self.layout.to_elements(self.constrain(np, np.asarray(z, float), self.anchors)[0])

    def labels(self, marked: np.ndarray) -> list[str]:
        """The names of the elements behind the marked coordinates."""
        owners, elements = np.unique(self.layout.owners(), return_index=True)
        return [self.layout.structure.labels[i] for i in elements[np.isin(owners, self.kept[marked])]]


def _even_breaks(count: int) -> np.ndarray:
    """The shifts with which z = 0 breaks a stick into equal pieces."""
    return np.log(np.arange(count, 0, -1.0))


def _take(values: Array, index: np.ndarray) -> Array:
    """`values[..., index]`, as a slice where it is one: the gradient of a gather is slow to compile and to run."""
    first = int(index[0]) if len(index) else 0
    return values[..., first : first + len(index)] if (np.diff(index) == 1).all() else values[..., index]
