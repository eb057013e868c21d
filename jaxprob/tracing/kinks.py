"""Finding the operations at which a function may have a kink, and rounding them off."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprob.tracing.graph import Graph, Node, Slot

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


def find_kinks(graph: Graph, parameters: Iterable[Slot]) -> list[Node]:
    """The abs, max, min, relu and where that act on the parameters. Many turn out smooth, as in a Huber loss."""
    varying = graph.downstream(parameters)
    return [
        node
        for node in graph.nodes
        if not varying.isdisjoint(node.inputs)
        and graph.is_float(node.outputs[0] if node.outputs else node.inputs[0])
        and _argument(graph, node)
    ]


def rounded(graph: Graph, kinks: list[Node], known: dict[Slot, Any], widths: Any) -> dict[Slot, Any]:
    """`known`, with the result of each kink replaced by one that bends smoothly over the given width."""
    known = dict(known)
    for node, width in zip(kinks, widths, strict=True):
        gap, values = _gap(graph, node, known), graph.evaluate(known, node.inputs)
        is_finite = jnp.isfinite(gap)
        size = jnp.sqrt(jnp.where(is_finite, gap, 0.0) ** 2 + width**2)
        step = (1 + jnp.where(is_finite, gap / size, jnp.sign(gap))) / 2
        (exact,) = graph.evaluate(known, node.outputs)
        if node.name == "abs":
            smooth = size
        elif node.name in ("max", "min"):
            smooth = (values[0] + values[1] + (size if node.name == "max" else -size)) / 2
        elif node.name == "custom_jvp_call":
            smooth = (gap + size) / 2
        elif node.name == "select_n":
            is_finite &= jnp.isfinite(values[1] + values[2])
            smooth = values[1] + step * (values[2] - values[1])
        else:
            smooth = 2 * step - 1 if node.name == "sign" else step
        known[node.outputs[0]] = jnp.where(is_finite, smooth, exact)
    return known


def spreads(graph: Graph, kinks: list[Node], known: dict[Slot, Any]) -> list[Any]:
    """For each kink, the typical distance of its argument from it."""
    gaps = [abs(_gap(graph, node, known)) for node in kinks]
    return [jnp.where(jnp.isfinite(gap), gap, 0.0).mean() for gap in gaps]


def _gap(graph: Graph, node: Node, known: dict[Slot, Any]) -> Any:
    slots, combine = _argument(graph, node) or ((), float)
    return combine(*graph.evaluate(known, slots))


def _argument(graph: Graph, node: Node) -> tuple[tuple[Slot, ...], Callable[..., Any]] | None:
    """The values, and the function of them, that changes sign at an operation's kink; None if it has none."""
    if node.is_smooth:
        return None
    if node.name == "abs" and not _is_only_tested(graph, node) and not _is_positive(graph, node.inputs[0]):
        return node.inputs, lambda a: a
    if node.name == "sign" or (node.name == "custom_jvp_call" and [n.name for n in node.inner()[0].nodes] == ["max"]):
        return node.inputs[-1:], lambda a: a
    if node.name in ("max", "min") and not any(np.isinf(graph.literals.get(slot, 0)).all() for slot in node.inputs):
        return node.inputs, lambda a, b: a - b
    test = graph.producers.get(node.inputs[0]) if node.name in ("select_n", "convert_element_type") else None
    if test and test.name in _COMPARISONS and not test.is_smooth and graph.is_float(test.inputs[0]):
        return test.inputs, lambda a, b: _COMPARISONS[test.name] * (a - b)
    return None


def _is_positive(graph: Graph, slot: Slot) -> bool:
    """As a sum of exponentials is, in `logsumexp`."""
    node = graph.producers.get(slot)
    return node is not None and (
        node.name == "exp" or (node.name == "reduce_sum" and _is_positive(graph, node.inputs[0]))
    )


def _is_only_tested(graph: Graph, node: Node) -> bool:
    """As in `abs(x) < 0.1`, which picks a formula."""
    return all(reader.name in _COMPARISONS for reader in graph.nodes if node.outputs[0] in reader.inputs) and (
        node.outputs[0] not in graph.outputs
    )
