"""The names, shapes and labels of a model's parameters."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprob.errors import InputError, suggest
from jaxprob.parameters.specs import Spec, real, to_numbers


class Leaf(NamedTuple):
    """One array of a parameter. Only a pytree has more than one."""

    name: str
    path: str  # the name, then the way down the pytree: "net.dense.kernel"
    spec: Spec
    is_hyper: bool
    elements: slice  # its place among the elements of all leaves


class Structure:
    """Converts between a dict of parameters, its list of leaves, and one flat vector of all their elements."""

    def __init__(self, params: Mapping[str, Any], hyper: Mapping[str, Any]) -> None:
        for name in hyper:
            if name in params:
                raise InputError(f"{name!r} is declared in both params and hyper.")
        self.leaves: list[Leaf] = []
        self.trees: dict[str, Any] = {}
        self.size = 0
        for name, declared in {**params, **hyper}.items():
            if not isinstance(name, str):
                raise InputError(f"Parameter names must be strings, not {name!r}.")
            found, self.trees[name] = jax.tree.flatten_with_path(declared, is_leaf=_is_array_like)
            for keys, value in found:
                path = ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in keys)])
                if not isinstance(value, Spec):
                    value = real(init=to_numbers(value, f"Parameter {path!r}, which is not a spec,"))
                elements = slice(self.size, self.size + value.init.size)
                self.leaves.append(Leaf(name, path, value, name in hyper, elements))
                self.size = elements.stop

    def to_dict(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The dict that users see, from one array per leaf."""
        rest = iter(arrays)
        return {name: tree.unflatten(itertools.islice(rest, tree.num_leaves)) for name, tree in self.trees.items()}

    def split(self, flat: np.ndarray, axis: int = -1) -> list[np.ndarray]:
        """One array per leaf, from an array that has every element along `axis`."""
        axis %= flat.ndim
        before, after = flat.shape[:axis], flat.shape[axis + 1 :]
        return [
            flat[(slice(None),) * axis + (leaf.elements,)].reshape(before + leaf.spec.shape + after)
            for leaf in self.leaves
        ]

    def unflatten(self, flat: np.ndarray, axis: int = -1) -> dict[str, Any]:
        return self.to_dict(self.split(flat, axis))

    @cached_property
    def labels(self) -> list[str]:
        """A name for every element, such as "b", "w[age]" and "w[2,0]"."""
        labels = []
        for leaf in self.leaves:
            axes = [axis or map(str, range(n)) for axis, n in zip(leaf.spec.labels, leaf.spec.shape, strict=True)]
            labels += [f"{leaf.path}[{','.join(at)}]" if at else leaf.path for at in itertools.product(*axes)]
        return labels

    def label(self, element: int) -> str:
        """One of `labels`, without making the others."""
        leaf = self.leaf_of(element)
        at = np.unravel_index(element - leaf.elements.start, leaf.spec.shape)
        parts = [axis[i] if axis else str(i) for axis, i in zip(leaf.spec.labels, at, strict=True)]
        return f"{leaf.path}[{','.join(parts)}]" if parts else leaf.path

    def leaf_of(self, element: int) -> Leaf:
        return next(leaf for leaf in self.leaves if element < leaf.elements.stop)

    def assign(self, key: str, value: Any, argument: str) -> list[tuple[int, tuple[int, ...] | None, Any]]:
        """What `key: value` in `init` or `fixed` sets, as (leaf, element or None for the whole, value)."""
        if key in self.trees:
            tree, at = self.trees[key], [i for i, leaf in enumerate(self.leaves) if leaf.name == key]
            try:
                values = [value] * len(at) if isinstance(value, Number) else tree.flatten_up_to(value)
            except (TypeError, ValueError) as error:
                raise InputError(f"{argument}[{key!r}] does not have the parameter's structure: {error}") from None
            return [(i, None, part) for i, part in zip(at, values, strict=True)]
        for i, leaf in enumerate(self.leaves):
            if key == leaf.path:
                return [(i, None, value)]
            if str(key).startswith(leaf.path + "[") and key.endswith("]"):
                element = self._find_element(leaf, key)
                if element is not None:
                    return [(i, element, value)]
        known = [*self.trees, *(self.labels[:2000] if "[" in str(key) else [])]
        raise InputError(f"{argument} names {key!r}, which the model does not have. {suggest(key, known)}")

    def _find_element(self, leaf: Leaf, key: str) -> tuple[int, ...] | None:
        shape = leaf.spec.shape
        if any(leaf.spec.labels) and key in self.labels[leaf.elements]:  # a label wins over a position
            return tuple(int(i) for i in np.unravel_index(self.labels[leaf.elements].index(key), shape))
        parts = [part.strip() for part in key[len(leaf.path) + 1 : -1].split(",")]
        if len(parts) != len(shape):
            return None
        element = []
        for part, labels, size in zip(parts, leaf.spec.labels, shape, strict=True):
            if labels and part in labels:
                element.append(labels.index(part))
            elif part.isdecimal() and int(part) < size:
                element.append(int(part))
            else:
                return None
        return tuple(element)


def _is_array_like(node: Any) -> bool:
    """Whether a node of a pytree is one array. Nested lists of plain numbers are."""
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        return len(node) > 0 and all(isinstance(item, Number) or _is_array_like(item) for item in node)
    return False
