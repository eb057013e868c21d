"""Polynomial structure: whether a likelihood is quadratic in its data, and how linear it is in its parameters."""

from collections.abc import Iterable
from math import inf

from jaxprob.tracing.graph import Graph, Node, Slot

_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy cumsum expand_dims name neg pad reduce_sum reshape rev slice split
    squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)


def count_linear_forms(graph: Graph, leaves: list[Slot]) -> int:
    """How many different sets of leaves, combined linearly, go into something that is not linear.

    A generalised linear model has one, or two with a scale.
    """
    forms = {slot: frozenset([slot]) for slot in leaves}
    curved: set[Slot] = set()
    found: set[frozenset[Slot]] = set()
    for node in graph.nodes:
        inputs = [1 if slot in forms else inf if slot in curved else 0 for slot in node.inputs]
        used = [forms[slot] for slot in node.inputs if slot in forms]
        if any(inputs) and degree_of(graph, node, inputs) == 1:
            forms.update(dict.fromkeys(node.outputs, frozenset().union(*used)))
        elif any(inputs):
            curved.update(node.outputs)
            found.update(used)
    return len(found)


def adds_exponentials(graph: Graph, leaves: list[Slot]) -> bool:
    """Whether multiples of exponentials of the leaves are added up, as in a mixture or a sum of decays."""
    varying = graph.downstream(leaves)
    terms: set[Slot] = set()
    for node in graph.nodes:
        count = sum(slot in terms for slot in node.inputs)
        if (node.name == "add" and count > 1) or (node.name in ("reduce_sum", "dot_general") and count):
            return True
        callee = _callee(node) if node.name == "custom_jvp_call" and not varying.isdisjoint(node.inputs) else ""
        if "logsumexp" in callee or ("logaddexp" in callee and varying.issuperset(node.inputs)):
            return True
        is_kept = node.name in ("mul", "div", "select_n") or (node.name in _LINEAR and node.name != "sub")
        if (node.name == "exp" and node.inputs[0] in varying) or (count and is_kept):
            terms.update(node.outputs)
    return False


def _callee(node: Node) -> str:
    called = node.params["call_jaxpr"]
    return str(getattr(called, "jaxpr", called).debug_info.func_name)


def polynomial_degree(graph: Graph, variables: Iterable[Slot]) -> float:
    """The output's degree as a polynomial in the variables; infinite if it is not shown to be one."""
    degrees: dict[Slot, float] = dict.fromkeys(variables, 1)
    for node in graph.nodes:
        inputs = [degrees.get(slot, 0) for slot in node.inputs]
        if any(inputs):
            degrees.update(dict.fromkeys(node.outputs, degree_of(graph, node, inputs)))
    return degrees.get(graph.outputs[0], 0)


def degree_of(graph: Graph, node: Node, inputs: list[float]) -> float:
    name = node.name
    if name in _LINEAR or (name == "convert_element_type" and graph.is_float(node.outputs[0])):
        return max(inputs)
    if name in ("mul", "dot_general"):
        return sum(inputs)
    if name == "square" or (name == "pow" and graph.literals.get(node.inputs[1]) == 2):
        return 2 * inputs[0]
    if name == "integer_pow" and node.params["y"] > 0:
        return node.params["y"] * inputs[0]
    if name in ("select_n", "triangular_solve") and not inputs[0]:
        return max(inputs)
    if name in ("div", "gather") and not inputs[1] and graph.is_float(node.outputs[0]):
        return inputs[0]
    return inf
