"""The flat vector of coordinates behind a model's parameters, given what is held."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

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
        self, structure: Structure, init: Mapping[str, Any], fixed: Mapping[str, Any], identified: Collection[int] = ()
    ) -> None:
        """`identified` lists the leaves that the prior in use reads."""
        self.structure = structure
        values, masks = _starting_values(structure, init, fixed, identified)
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
        named = {i for key in init for i, _, _ in structure.assign(key, init[key], "init")}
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
            held[span].reshape(leaf.spec.shape)
            if mask is None
            else leaf.spec.domain.to_value(xp, x[span], mask, leaf.spec.shape)
            for leaf, span, mask in self.places
        ]

    def to_elements(self, x: np.ndarray) -> np.ndarray:
        """Every element on the user's scale, as one vector."""
        return np.concatenate([np.empty(0), *(leaf.ravel() for leaf in self.to_leaves(np, x, self.held))])

    def gauge(self, xp: Any, x: Array) -> Array:
        return sum(leaf.spec.domain.gauge(xp, x[span], held) for leaf, span, held in self.variables if held is not None)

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
        pushed = np.zeros((self.structure.size, directions.shape[1]))
        directions = abs(directions) if absolute else directions
        for leaf, span, held in self.places:
            domain = leaf.spec.domain
            if held is not None and domain.elementwise:
                pushed[leaf.elements] = directions[span]
            elif held is not None:
                # The complex step gives derivatives to full precision with nothing to compile.
                steps = x[span] + 1e-150j * np.eye(held.size)
                columns = [domain.to_value(np, u, held, leaf.spec.shape).imag.ravel() for u in steps]
                jacobian = 1e150 * np.transpose(columns)
                pushed[leaf.elements] = (abs(jacobian) if absolute else jacobian) @ directions[span]
        return pushed


def _starting_values(
    structure: Structure, init: Mapping[str, Any], fixed: Mapping[str, Any], identified: Collection[int]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each leaf's starting value, and the mask of its held coordinates."""
    leaves = structure.leaves
    values = [leaf.spec.init.copy() for leaf in leaves]
    owners = [leaf.spec.domain.owners(leaf.spec.shape) for leaf in leaves]
    masks = [np.full(own.max(initial=-1) + 1, leaf.is_hyper) for leaf, own in zip(leaves, owners, strict=True)]
    for argument, given in (("init", init), ("fixed", fixed)):
        if not isinstance(given, Mapping):
            raise InputError(f"{argument} must map names to values, not be a {type(given).__name__}.")
        changes = [(key, *change) for key in given for change in structure.assign(key, given[key], argument)]
        touched: dict[int, np.ndarray] = {}
        for key, i, element, value in sorted(changes, key=lambda change: change[2] is not None):
            what, set_here = f"{argument}[{key!r}]", touched.setdefault(i, np.zeros_like(masks[i]))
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
