"""A jaxpr as a flat list of operations on numbered values, any part of which can be evaluated."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxprob.data.sparse import Triplets

Slot = int

_NARROW = frozenset(map(np.dtype, ("float32", "float16")))
_DENSITIES = os.path.join("jaxprob", "logpdf", "")
_KINKED = "laplace "  # the one density with a kink
_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type")


class Node(NamedTuple):
    name: str
    primitive: Any
    params: dict[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    has_effect: bool = False
    is_smooth: bool = False  # part of one of jaxprob's densities, whose branches meet smoothly

    def inner(self) -> list["Graph"]:
        """The functions that this operation calls: a loop's body, a conditional's branches."""
        return [Graph(jaxpr) for value in self.params.values() for jaxpr in jaxprs_in(value)]


def jaxprs_in(value: Any) -> Iterator[Any]:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from jaxprs_in(item)


class Graph:
    """The operations that lead to a jaxpr's outputs, with every `jit` call written out in place.

    Arrays that the function captured are in `constants`. They are arguments of compiled code, never part of it.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.avals: list[Any] = []
        self.literals: dict[Slot, Any] = {}
        self.constants: dict[Slot, Any] = {}
        self.nodes: list[Node] = []
        self.inputs = [self.add_slot(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._inline(jaxpr, self.inputs)
        self.prune()

    def add_slot(self, aval: Any) -> Slot:
        self.avals.append(aval)
        return len(self.avals) - 1

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return getattr(self.avals[slot], "shape", ())

    def is_float(self, slot: Slot) -> bool:
        return jax.dtypes.issubdtype(self.avals[slot].dtype, np.inexact)

    def prune(self) -> None:
        """Drop what the outputs do not need, and note in `used` what they do."""
        self.nodes, self.used = self._needed(self.outputs, (), effects=True)
        self.constants = {slot: value for slot, value in self.constants.items() if slot in self.used}
        vars(self).pop("producers", None)

    @cached_property
    def producers(self) -> dict[Slot, Node]:
        return {slot: node for node in self.nodes for slot in node.outputs}

    def downstream(self, sources: Iterable[Slot]) -> set[Slot]:
        """The sources, and every value that depends on one."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def upstream(self, targets: Iterable[Slot]) -> set[Slot]:
        """The targets, and every value that one depends on."""
        return self._needed(targets, (), effects=False)[1]

    def absorb_transposes(self, slot: Slot) -> None:
        """Write `w @ X.T` as a product with X itself."""
        turned = {node.outputs[0] for node in self.nodes if node.name == "transpose" and node.inputs == (slot,)}
        for i, node in enumerate(self.nodes if turned else ()):
            if node.name == "dot_general" and not turned.isdisjoint(node.inputs):
                axes, batch = node.params["dimension_numbers"]
                pairs = [
                    (slot, tuple(1 - a for a in own)) if at in turned else (at, own)
                    for at, own in zip(node.inputs, axes, strict=True)
                ]
                if len(axes[0]) == 1 and not batch[0]:
                    inputs, axes = zip(*pairs, strict=True)
                    self.nodes[i] = node._replace(
                        inputs=inputs, params=node.params | {"dimension_numbers": (axes, batch)}
                    )
        self.prune()

    def walk(self) -> Iterator[Node]:
        """Every operation, at any depth."""
        for node in self.nodes:
            yield node
            for graph in node.inner():
                yield from graph.walk()

    def exposes(self, name: str, sources: Iterable[Slot]) -> bool:
        """Whether differentiating in the sources meets an operation of this name, outside custom rules."""
        varying = self.downstream(sources)
        return any(
            node.name == name or any(graph.exposes(name, graph.inputs) for graph in node.inner())
            for node in self.nodes
            if not node.name.startswith("custom_") and not varying.isdisjoint(node.inputs)
        )

    def evaluate(self, known: dict[Slot, Any], targets: Sequence[Slot] | None = None) -> list[Any]:
        """The values of `targets` (by default the outputs), computing only what `known` does not give."""
        nodes, _ = self._needed(self.outputs if targets is None else targets, known, effects=targets is None)
        widen = jax.dtypes.canonicalize_dtype(float) == np.float64 and any(map(_is_narrow, self.avals))
        values = {**self.literals, **known}
        for node in nodes:
            arguments = [values[slot] for slot in node.inputs]
            bind = self._bind_widened if widen else lambda node, arguments: _bind(node, arguments, node.params)
            if node.name == "dot_general" and any(isinstance(value, Triplets) for value in arguments):
                results = [_sparse_product(node, arguments)]
            elif node.name == "pow" and node.inputs[1] not in self.literals and self.is_float(node.inputs[1]):
                results = _power(lambda *pair: bind(node, list(pair))[0], *arguments)  # noqa: B023
            else:
                results = bind(node, arguments)
            for slot, result in zip(node.outputs, results, strict=True):
                values.setdefault(slot, result)
        return [values[slot] for slot in (self.outputs if targets is None else targets)]

    def _bind_widened(self, node: Node, arguments: list[Any]) -> list[Any]:
        """Run in float64 what JAX traced in float32, as it does the mean of booleans, whatever the scope."""
        is_opaque = node.name.startswith(("bitcast", "random", "pure_callback")) or any(
            True for value in node.params.values() for _ in jaxprs_in(value)
        )
        params = node.params
        if not is_opaque:
            wide = {key: np.dtype(float) for key in _DTYPE_PARAMS if params.get(key) in _NARROW}
            params = {**params, **wide}
        arguments = [
            jax.lax.convert_element_type(value, aval.dtype if is_opaque else np.float64) if _is_narrow(aval) else value
            for value, aval in zip(arguments, (self.avals[slot] for slot in node.inputs), strict=True)
        ]
        return _bind(node, arguments, params)

    def _needed(self, targets: Iterable[Slot], known: Collection[Slot], effects: bool) -> tuple[list[Node], set[Slot]]:
        needed, nodes = {slot for slot in targets if slot not in known}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or (effects and node.has_effect):
                nodes.append(node)
                needed.update([slot for slot in node.inputs if slot not in known] if known else node.inputs)
        return nodes[::-1], needed

    def _inline(self, closed: Any, inputs: Sequence[Slot], is_smooth: bool = False) -> list[Slot]:
        jaxpr = getattr(closed, "jaxpr", closed)
        source = str(jaxpr.debug_info.func_src_info)
        is_smooth = is_smooth or (_DENSITIES in source and not source.startswith(_KINKED))
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self.add_slot(var.aval)
            # JAX caches its wrapper of a NumPy array while that lives, in the precision it was made in.
            self.constants[slots[var]] = np.asarray(value) if isinstance(value, np.ndarray) else value

        def read(var: Any) -> Slot:
            if isinstance(var, core.Literal):
                self.literals[len(self.avals)] = var.val
                return self.add_slot(var.aval)
            return slots[var]

        for equation in jaxpr.eqns:
            primitive, arguments = equation.primitive, tuple([read(var) for var in equation.invars])
            if primitive.name == "jit":
                results = self._inline(equation.params["jaxpr"], arguments, is_smooth)
            else:
                results = [self.add_slot(var.aval) for var in equation.outvars]
                has_effect = bool(equation.effects) and not equation.outvars
                self.nodes.append(
                    Node(primitive.name, primitive, equation.params, arguments, (*results,), has_effect, is_smooth)
                )
            slots.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]


def _sparse_product(node: Node, arguments: list[Any]) -> Any:
    side = int(isinstance(arguments[1], Triplets))
    axes = node.params["dimension_numbers"][0]
    product = arguments[side].contract(axes[side][0], jnp.moveaxis(arguments[1 - side], axes[1 - side][0], 0))
    return jnp.moveaxis(product, 0, -side)


def _power(power: Callable[[Any, Any], Any], base: Any, exponent: Any) -> list[Any]:
    """0 ** h with zero derivatives, as at the control dose of a Hill curve. JAX's second derivatives there are NaN."""
    at_zero = base == 0
    return [
        jnp.where(
            at_zero, power(*jax.lax.stop_gradient((base, exponent))), power(jnp.where(at_zero, 1, base), exponent)
        )
    ]


def _is_narrow(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in _NARROW


def _bind(node: Node, arguments: list[Any], params: dict[str, Any]) -> list[Any]:
    result = node.primitive.bind(*arguments, **node.primitive.get_bind_params(params))
    return result if node.primitive.multiple_results else [result]
