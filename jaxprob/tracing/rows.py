"""Showing that each row's value depends on that row alone.

The function is traced at two row counts. An axis whose length follows the count is a row axis. The rows are
independent if the two traces are otherwise identical, literals included, and no operation mixes along that
axis. An operation that is not known here counts as mixing.
"""

from math import prod

import numpy as np

from jaxprob.tracing.fingerprint import describe_params
from jaxprob.tracing.graph import Graph, Node, Slot

Axes = dict[Slot, int]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc erfcx exp exp2 expm1
    floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min
    mul name ne neg nextafter not one_minus_square or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
# These can mix rows only in ways that change the length of the row axis, or that lose it or double it.
_SHOWN_BY_SHAPES = frozenset(
    """argmax argmin broadcast_in_dim concatenate dot_general dynamic_slice expand_dims reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum slice split squeeze stack tile top_k transpose
    unstack""".split()  # noqa: SIM905
)
_ALONG_AN_AXIS = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "rev", "sort"})
_ON_MATRICES = frozenset({"cholesky", "eigh", "lu", "qr", "svd"})
_CALLS = frozenset(
    """checkpoint closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call platform_index remat remat2 scan
    while""".split()  # noqa: SIM905
)
_SHAPE_PARAMS = frozenset({"shape", "new_sizes", "limit_indices", "slice_sizes", "sharding", "out_sharding"})


class DependentRows(Exception):
    """Independence could not be shown. The message says why."""


def find_row_axes(graph: Graph, other: Graph, counts: tuple[int, int]) -> Axes:
    """The row axis of each value that has one. `counts` are the row counts at which the two were traced."""
    signatures = [([(node.name, node.inputs) for node in g.nodes], len(g.avals), g.outputs) for g in (graph, other)]
    if signatures[0] != signatures[1]:
        raise DependentRows("what it computes changes with the number of rows")
    axes = _axes_from_shapes(graph, other, counts)
    positions: dict[Slot, tuple[int, ...] | None] = {}  # values that number the rows: all over, or in some columns
    for slot, value in graph.constants.items():
        _compare_constants(slot, value, other.constants[slot], axes, positions)
    for node, twin in zip(graph.nodes, other.nodes, strict=True):
        numbers_rows = not positions.keys().isdisjoint(node.inputs)
        for slot in graph.literals.keys() & set(node.inputs):
            pair = graph.literals[slot], other.literals[slot]
            if not np.array_equal(*pair, equal_nan=True) and not (numbers_rows and pair == counts):
                raise DependentRows("it uses the number of rows, as len() and mean() do")
        if describe_params(node, _SHAPE_PARAMS) != describe_params(twin, _SHAPE_PARAMS):
            raise DependentRows(f"its {node.name} changes with the number of rows")
        for inner, inner_twin in zip(node.inner(), twin.inner(), strict=True):
            find_row_axes(inner, inner_twin, counts)
        if numbers_rows:
            _follow_positions(graph, node, axes, positions, counts[0])
        elif node.name == "iota" and axes.get(node.outputs[0]) == node.params["dimension"]:
            positions[node.outputs[0]] = None
        elif not axes.keys().isdisjoint((*node.inputs, *node.outputs)) and not _keeps_rows_apart(graph, node, axes):
            raise DependentRows(f"it combines rows in {node.name}")
    if not positions.keys().isdisjoint(graph.outputs):
        raise DependentRows("it uses the position of a row")
    return axes


def _axes_from_shapes(graph: Graph, other: Graph, counts: tuple[int, int]) -> Axes:
    axes = {}
    for slot in sorted(graph.used.union(*(node.outputs for node in graph.nodes))):
        shape, twin = graph.shape(slot), other.shape(slot)
        if shape != twin:
            pairs = list(zip(shape, twin, strict=False))
            changed = [axis for axis, (a, b) in enumerate(pairs) if a != b]
            if len(shape) != len(twin) or len(changed) != 1 or pairs[changed[0]] != counts:
                where = graph.producers[slot].name if slot in graph.producers else "an array that it captures"
                raise DependentRows(f"it pairs, shifts or regroups rows in {where}")
            axes[slot] = changed[0]
    return axes


def _compare_constants(
    slot: Slot, value: np.ndarray, twin: np.ndarray, axes: Axes, positions: dict[Slot, tuple[int, ...] | None]
) -> None:
    if value is twin:
        return
    if slot not in axes:
        same = np.array_equal(value, twin, equal_nan=True)
    elif all(np.ndim(array) == 1 and np.array_equal(array, np.arange(len(array))) for array in (value, twin)):
        same, positions[slot] = True, None
    else:
        first = np.take(np.asarray(value), [0], axis=axes[slot])
        same = bool((np.asarray(value) == first).all() and (np.asarray(twin) == first).all())
    if not same:
        raise DependentRows("it builds an array from the number of rows")


def _keeps_rows_apart(graph: Graph, node: Node, axes: Axes) -> bool:
    name, params = node.name, node.params
    if name in _CALLS:  # their bodies have been checked, and a scan over rows would differ in its length
        return True
    if not all(slot in axes for slot in node.outputs):
        return False
    if name in ELEMENTWISE or name in _SHOWN_BY_SHAPES or name == "iota":
        return True
    axis, shape = axes.get(node.inputs[0]), graph.shape(node.inputs[0])
    if name == "gather":
        numbers = params["dimension_numbers"]
        if axis is None or axis in numbers.operand_batching_dims:
            return True
        return axis not in numbers.start_index_map and params["slice_sizes"][axis] == shape[axis]
    if name.startswith("scatter"):
        indexed = params["dimension_numbers"].scatter_dims_to_operand_dims
        return axis is not None and axis not in indexed and node.inputs[2] in axes
    if name == "dynamic_update_slice":
        return node.inputs[1] in axes
    if name == "triangular_solve":  # its matrix is square, so rows are a batch axis or the free side
        return True
    if axis is None:
        return False
    if name in _ALONG_AN_AXIS:
        return axis not in np.atleast_1d(params.get("axis", params.get("dimension", params.get("dimensions", axis))))
    if name == "reshape":
        after = graph.shape(node.outputs[0])[: axes[node.outputs[0]]]
        return params["dimensions"] is None and prod(shape[:axis]) == prod(after)
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "conv_general_dilated":
        return axis == params["dimension_numbers"].lhs_spec[0] and node.inputs[1] not in axes
    if name.startswith("reduce_window"):
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if name == "lu_pivots_to_permutation":
        return axis < len(shape) - 1
    return name in _ON_MATRICES and axis < len(shape) - 2


def _follow_positions(
    graph: Graph, node: Node, axes: Axes, positions: dict[Slot, tuple[int, ...] | None], count: int
) -> None:
    """Allow row numbers only on their way to `values[arange(n), y]`, where each row picks from itself."""
    first, output = node.inputs[0], node.outputs[0]
    literal = graph.literals.get(node.inputs[-1])
    if node.name == "gather" and first not in positions:
        index_map = node.params["dimension_numbers"].start_index_map
        columns = positions[node.inputs[1]] or range(len(index_map))
        if [index_map[column] for column in columns] == [axes.get(first)]:
            return
    elif node.name == "convert_element_type" and not graph.is_float(output) and graph.avals[output].dtype.itemsize > 2:
        positions[output] = positions[first]
        return
    elif all(positions.get(slot) is None for slot in node.inputs):
        if node.name == "lt" and literal == 0:  # always false
            return
        if node.name == "add" and literal == count:  # wraps a negative index, in the branch that is never taken
            positions[output] = (-1,)
            return
        if node.name in ("broadcast_in_dim", "reshape") and _keeps_rows_apart(graph, node, axes):
            positions[output] = None
            return
        is_last_axis = node.params.get("dimension") == len(graph.shape(output)) - 1
        if node.name == "concatenate" and is_last_axis and all(graph.shape(slot)[-1] == 1 for slot in node.inputs):
            positions[output] = tuple(i for i, slot in enumerate(node.inputs) if slot in positions)
            return
    elif node.name == "select_n" and positions.get(node.inputs[1], ()) is None:
        test = graph.producers.get(first)
        is_never = first in graph.constants and not np.any(graph.constants[first])  # NumPy made the test
        if is_never or (test and test.name == "lt" and test.inputs[0] == node.inputs[1]):
            positions[output] = None
            return
    raise DependentRows("it uses the position of a row")
