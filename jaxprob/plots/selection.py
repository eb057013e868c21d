"""Which results a plot takes, and which of their elements it draws."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError, suggest
from jaxprob.parameters.structure import Structure

Names = str | Sequence[str] | None


def require_result(result: Any, attribute: str, wanted: str) -> None:
    if not hasattr(result, attribute):
        raise InputError(f"This plot takes {wanted}, not a {type(result).__name__}.")


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def choose(structure: Structure, names: Names, usual: np.ndarray) -> np.ndarray:
    """The positions of the named parameters and elements or, without names, of those that `usual` marks."""
    found = [np.flatnonzero(usual)] if names is None else [_positions(structure, name) for name in listed(names)]
    if not sum(map(len, found)):
        raise InputError("There is nothing to plot: no element is named, or estimated.")
    return np.concatenate(found)


def _positions(structure: Structure, name: str) -> np.ndarray:
    if any(name in (leaf.name, leaf.path) for leaf in structure.leaves):
        return np.flatnonzero(belongs_to(structure, [name]))
    if name in structure.labels:
        return np.array([structure.labels.index(name)])
    known = [*structure.trees, *(structure.labels[:2000] if "[" in str(name) else [])]
    raise InputError(f"names has {name!r}, which the result does not have. {suggest(name, known)}")


def belongs_to(structure: Structure, names: Iterable[str]) -> np.ndarray:
    """Marks the elements of these parameters."""
    marks, wanted = np.zeros(structure.size, bool), set(names)
    for leaf in structure.leaves:
        marks[leaf.elements] = leaf.name in wanted or leaf.path in wanted
    return marks


def maximised(fit: Any) -> np.ndarray:
    """Marks the elements that are neither held nor, unless that leaves none, integrated out."""
    marks = fit.elements.estimated & ~belongs_to(fit.structure, fit.integrated)
    return np.asarray(marks if marks.any() else fit.elements.estimated)


def flatten(values: Mapping[str, Any], leading: int = 0) -> np.ndarray:
    """A dict like `params` as one array, with every element along the axis after the `leading` ones."""
    leaves = [np.asarray(leaf) for tree in values.values() for leaf in jax.tree.leaves(tree)]
    return np.concatenate([leaf.reshape(*leaf.shape[:leading], -1) for leaf in leaves], axis=-1)
