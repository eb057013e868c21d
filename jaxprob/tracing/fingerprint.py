"""Keys for compiled code: two graphs with the same fingerprint compute the same function and derivatives."""

import hashlib
import os
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxprob.tracing.graph import Graph, Node

_LIBRARIES = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_lin", "custom_vmap_call"})


def fingerprint(graph: Graph) -> Hashable:
    """Covers operations, shapes, literals and nested constants, but not the values of `graph.constants`."""
    foreign: list[Node] = []
    key = _describe_graph(graph, foreign)
    # A derivative rule is a Python function that may read anything, so its trace has to stand in for it.
    return (key, _describe_derivatives(graph)) if foreign else key


def fingerprint_call(function: Callable[..., Any], *arguments: Any) -> Hashable:
    """Covers all that a fresh trace of a call holds, captured arrays included. For code that is not differentiated."""
    return _describe_closed(jax.make_jaxpr(lambda *args: function(*args))(*arguments), [])


def describe_params(node: Node, skip: frozenset[str]) -> Hashable:
    """The static arguments of one operation, without the functions that it calls."""
    return tuple(
        (name, _describe(value, None))
        for name, value in node.params.items()
        if name not in skip and not _is_rule(node, value)
    )


def _describe_graph(graph: Graph, foreign: list[Node]) -> Hashable:
    operations = []
    for node in graph.nodes:
        params = [_describe(value, foreign) for value in node.params.values() if not _is_rule(node, value)]
        if node.name in _CUSTOM:
            params.append(_library_rule(node))
            if params[-1] is None:
                foreign.append(node)
        operations.append((node.primitive, node.inputs, node.outputs, *params))
    return (
        tuple(operations),
        tuple([(slot, graph.avals[slot]) for slot in (*graph.inputs, *graph.constants) if slot in graph.used]),
        tuple([(slot, graph.avals[slot], np.asarray(value).tobytes()) for slot, value in graph.literals.items()]),
        tuple(graph.outputs),
    )


def _describe_closed(jaxpr: Any, foreign: list[Node]) -> Hashable:
    graph = Graph(jaxpr)
    return _describe_graph(graph, foreign), tuple(_describe(value, foreign) for value in graph.constants.values())


def _describe(value: Any, foreign: list[Node] | None) -> Hashable:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return None if foreign is None else _describe_closed(value, foreign)
    if isinstance(value, tuple | list):
        return tuple([_describe(item, foreign) for item in value])
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | np.ndarray | np.generic | jax.Array):  # by bytes, since NaN differs from itself
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, so the code is compiled afresh
    return value


def _is_rule(node: Node, value: Any) -> bool:
    return node.name in _CUSTOM and (callable(value) or hasattr(value, "call_wrapped"))


def _library_rule(node: Node) -> str | None:
    """Where a derivative rule is defined, if JAX or jaxprob wrote it: those read no changing state."""
    debug_info = getattr(node.params.get("jvp_jaxpr_fun", node.params.get("bwd")), "debug_info", None)
    source = str(getattr(debug_info, "func_src_info", "")).partition(" at ")[2]
    # `defjvps` wraps a user's rules in a function of JAX's own.
    return source if source.startswith(_LIBRARIES) and "custom_derivatives" not in source else None


def _describe_derivatives(graph: Graph) -> Hashable:
    slots = [*graph.inputs, *graph.constants]
    floats = [slot for slot in graph.inputs if slot in graph.used and graph.is_float(slot)]

    def twice_differentiated(*values: Any) -> Any:
        known = dict(zip(slots, values, strict=True))

        def total(varied: list[Any]) -> Any:
            outputs = graph.evaluate({**known, **dict(zip(floats, varied, strict=True))})
            return sum(jnp.sum(output) for output in outputs) + jnp.zeros(())

        def slope(varied: list[Any]) -> Any:
            return sum(jnp.sum(part) for part in jax.grad(total)(varied)) + jnp.zeros(())

        return jax.value_and_grad(slope)([known[slot] for slot in floats])

    shapes = [jax.ShapeDtypeStruct(graph.shape(slot), graph.avals[slot].dtype) for slot in slots]
    try:
        return fingerprint_call(twice_differentiated, *shapes)
    except (TypeError, ValueError, NotImplementedError):  # not differentiable in the data, say
        return object()
