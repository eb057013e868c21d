"""The arrays of terms that a function adds up, whether it returns them or only their total."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.tracing.degree import degree_of
from jaxprob.tracing.graph import Graph, Slot


def find_terms(graph: Graph, variables: list[Slot]) -> list[Slot]:
    """Values in which the output is linear, and through which alone it depends on the variables."""
    varying = graph.downstream(variables)
    totals = graph.downstream(slot for slot in varying if prod(graph.shape(slot)) == 1)
    found, waiting = set(), {graph.outputs[0]} & varying
    for node in reversed(graph.nodes):
        if node.outputs and node.outputs[0] in waiting & totals and len(node.outputs) == 1:
            is_linear = degree_of(graph, node, [slot in varying for slot in node.inputs]) == 1
            waiting.remove(node.outputs[0])
            if is_linear:
                waiting.update(varying.intersection(node.inputs))
            else:
                found.add(node.outputs[0])
    return sorted(found | waiting)


def evaluate_terms(graph: Graph, slots: list[Slot], known: dict[Slot, Any], total: Any) -> list[Array]:
    """Each term as it counts in `total` of the output, which is their sum and what does not vary."""
    values = graph.evaluate(known, slots)

    def add_up(parts: list[Any]) -> Any:
        return total(graph.evaluate(known | dict(zip(slots, parts, strict=True)))[0])

    terms = []
    for slot, value, factor in zip(slots, values, jax.grad(add_up)(values), strict=True):
        node = graph.producers.get(slot)
        if node and node.name == "dot_general" and not value.shape and len(graph.shape(node.inputs[0])) == 1:
            value = jnp.multiply(*graph.evaluate(known, node.inputs))  # as in u @ u
        terms.append(jnp.ravel(factor * jnp.where(factor == 0, 0.0, value)))
    return terms
