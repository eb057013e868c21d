"""The flat vector of coordinates behind a model's parameters, given what is held."""

import copy
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.errors import InputError
from jaxprob.parameters.domains import Array
from jaxprob.parameters.specs import fit_shape
from jaxprob.parameters.structure import Leaf, Structure


class Place(NamedTuple):
    """Where a leaf's numbers are: in the coordinates, or, if all of it is held, in the held values."""

    leaf: Leaf
    span: slice
    held: np.ndarray | None  # a mask over its coordinates; None when the whole leaf is held


class Layout:
    """Maps coordinates `x`, and the `held` values beside them, to the leaves that a model's functions take.

    A single held element keeps its coordinate, marked in `pinned`. Held values are never part of `key`,
    so changing one compiles nothing.
    """

    def __init__(
        self,
        structure: Structure,
        init: Mapping[str, Any],
        fixed: Mapping[str, Any],
        identified: Collection[int] = (),
        traced: bool = False,
    ) -> None:
        """`identified` lists the leaves that the prior in use reads. With `traced`, a tracer keeps the spec's start."""
        self.structure = structure
        values, masks = _starting_values(structure, init, fixed, identified, traced)
        self.places: list[Place] = []
        start, lower, upper, held_values = [np.empty(0)], [np.empty(0)], [np.empty(0)], [np.empty(0)]
        size = held_size = 0
        for leaf, value, mask in zip(structure.leaves, values, masks, strict=True):
            if mask.all():
                self.places.append(Place(leaf, slice(held_size, held_size + value.size), None))
                held_values.append(value.ravel())
                held_size += value.size
                continue
            u = leaf.spec.domain.to_coordinates(value, mask)
            low, high = leaf.spec.domain.bounds(mask, value.shape)
            self.places.append(Place(leaf, slice(size, size + u.size), mask))
            start.append(u)
            is_free_form = mask & (not leaf.spec.domain.elementwise)  # it holds a value, not the usual coordinate
            lower.append(np.where(is_free_form, -np.inf, low))
            upper.append(np.where(is_free_form, np.inf, high))
            size += u.size
        self.size = size
        self.pinned = np.zeros(size, bool)
        self.unchosen = np.zeros(size, bool)  # coordinates whose start nobody chose
        named = {change[1] for change in list_changes(structure, "init", init)}
        for i, (leaf, span, held) in enumerate(self.places):
            if held is not None:
                self.pinned[span] = held
                self.unchosen[span] = ~held & (not leaf.spec.has_init and i not in named)
        self.start, self.held = np.concatenate(start), np.concatenate(held_values)
        self.lower, self.upper = np.concatenate(lower), np.concatenate(upper)
        self.variables = [place for place in self.places if place.held is not None]

    @property
    def key(self) -> Hashable:
        """All that compiled code knows of this layout."""
        return tuple(
            (leaf.spec.shape, None)
            if held is None
            else (leaf.spec.shape, "" if leaf.spec.domain.elementwise else (leaf.spec.domain, held.tobytes()))
            for leaf, _, held in self.places
        )

    @property
    def dimension(self) -> int:
        """The number of parameters that are estimated."""
        redundant = sum(place.leaf.spec.domain.redundant for place in self.variables)
        return int(np.count_nonzero(~self.pinned)) - redundant

    def to_leaves(self, xp: Any, x: Array, held: Array) -> list[Array]:
        return [
            held[..., span].reshape(held.shape[:-1] + leaf.spec.shape)
            if mask is None
            else leaf.spec.domain.to_value(xp, x[..., span], mask, leaf.spec.shape)
            for leaf, span, mask in self.places
        ]

    def to_elements(self, x: np.ndarray) -> np.ndarray:
        """Every element on the user's scale, along the last axis."""
        elements = np.empty((*x.shape[:-1], self.structure.size))
        for place, values in zip(self.places, self.to_leaves(np, x, self.held), strict=True):
            leading = values.shape[: values.ndim - len(place.leaf.spec.shape)]
            elements[..., place.leaf.elements] = values.reshape(*leading, place.leaf.spec.init.size)
        return elements

    def at(self, start: Array, held: Array) -> "Layout":
        """This layout with other starting and held values, which may have a leading axis."""
        layout = copy.copy(self)
        layout.start, layout.held = start, held
        return layout

    def gauge(self, xp: Any, x: Array) -> Array:
        return sum(
            leaf.spec.domain.gauge(xp, x[..., span], held) for leaf, span, held in self.variables if held is not None
        )

    def owners(self) -> np.ndarray:
        """For each element, the index of its coordinate, or -1 if it is not estimated."""
        owners = np.full(self.structure.size, -1)
        for leaf, span, held in self.places:
            if held is not None:
                own = leaf.spec.domain.owners(leaf.spec.shape).ravel()
                owners[leaf.elements] = np.where((own < 0) | held[own], -1, own + span.start)
        return owners

    def push_forward(self, x: np.ndarray, directions: np.ndarray, absolute: bool = False) -> np.ndarray:
        """How every element changes along each column of `directions`; with `absolute`, if nothing cancelled."""
        pushed = np.zeros((*x.shape[:-1], self.structure.size, directions.shape[-1]))
        directions = abs(directions) if absolute else directions
        for leaf, span, held in self.places:
            domain, along = leaf.spec.domain, directions[..., span, :]
            if held is not None and domain.elementwise:
                pushed[..., leaf.elements, :] = along
            elif held is not None:
                # The complex step gives derivatives to full precision with nothing to compile.
                steps = x[..., None, span] + 1e-150j * np.eye(held.size)
                columns = 1e150 * domain.to_value(np, steps, held, leaf.spec.shape).imag
                jacobian = columns.reshape(*steps.shape[:-1], -1).swapaxes(-1, -2)
                pushed[..., leaf.elements, :] = (abs(jacobian) if absolute else jacobian) @ along
        return pushed


def list_changes(structure: Structure, argument: str, given: Any) -> list[tuple[str, int, tuple[int, ...] | None, Any]]:
    """(key, leaf, element or None, value) for all that `init` or `fixed` sets: whole leaves first, then elements."""
    if not isinstance(given, Mapping):
        raise InputError(f"{argument} must map names to values, not be a {type(given).__name__}.")
    changes = [(key, *change) for key in given for change in structure.assign(key, given[key], argument)]
    return sorted(changes, key=lambda change: change[2] is not None)


def _starting_values(
    structure: Structure, init: Mapping[str, Any], fixed: Mapping[str, Any], identified: Collection[int], traced: bool
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each leaf's starting value, and the mask of its held coordinates."""
    leaves = structure.leaves
    values = [leaf.spec.init.copy() for leaf in leaves]
    owners = [leaf.spec.domain.owners(leaf.spec.shape) for leaf in leaves]
    masks = [np.full(own.max(initial=-1) + 1, leaf.is_hyper) for leaf, own in zip(leaves, owners, strict=True)]
    for argument, given in (("init", init), ("fixed", fixed)):
        touched: dict[int, np.ndarray] = {}
        for key, i, element, value in list_changes(structure, argument, given):
            what, set_here = f"{argument}[{key!r}]", touched.setdefault(i, np.zeros_like(masks[i]))
            if traced and isinstance(value, jax.core.Tracer):
                value = values[i][element or ...]
            if element is None:
                values[i] = fit_shape(value, values[i].shape, what)
                set_here[:] = True
            elif owners[i][element] < 0:
                raise InputError(f"{what} names an element that is a constant.")
            else:
                values[i][owners[i] == owners[i][element]] = fit_shape(value, (), what)
                set_here[owners[i][element]] = True
        for i, set_here in touched.items():
            domain = leaves[i].spec.domain
            if not set_here.all() and np.isfinite(values[i]).all():
                values[i], set_here = domain.complete(values[i], set_here)
            if not domain.contains(values[i]):
                raise InputError(
                    f"{argument} gives {leaves[i].path!r} the value {values[i]}, but it must be {domain.describe()}."
                )
            masks[i] |= set_here & (argument == "fixed")
        if argument == "init":
            for i, leaf in enumerate(leaves):
                if leaf.spec.reference is not None and i not in identified:
                    masks[i] |= leaf.spec.reference.ravel()
                    values[i] = np.where(leaf.spec.reference, leaf.spec.init, values[i])
    for mask, leaf in zip(masks, leaves, strict=True):
        mask |= mask.size == leaf.spec.domain.redundant  # simplex(1) has nothing to estimate
    return values, masks
