"""Tracing a user's function afresh, finding the entries it reads, and explaining why it failed."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.data.sparse import SparseRows
from jaxprob.data.table import Table
from jaxprob.errors import TRACER_ADVICE, InputError, name_some, suggest
from jaxprob.parameters.structure import Structure
from jaxprob.tracing.captured import restore_precision
from jaxprob.tracing.fingerprint import fingerprint
from jaxprob.tracing.graph import Graph, Slot

Shapes = dict[str, jax.ShapeDtypeStruct]

_MOST_OFFERED = 16  # beyond this many entries, offering them all costs more than finding those that are read


class Trace:
    """The graph of `function(params, data)`, with the slots of the parameters and of the entries it uses."""

    def __init__(self, graph: Graph, leaf_count: int, names: Sequence[str], tree: Any) -> None:
        self.graph, self.tree = graph, tree
        self.leaves = graph.inputs[:leaf_count]
        self.offered = dict(zip(names, graph.inputs[leaf_count:], strict=True))
        self.entries = {name: slot for name, slot in self.offered.items() if slot in graph.used}

    @cached_property
    def key(self) -> Hashable:
        return fingerprint(self.graph), tuple(self.leaves), tuple(self.entries.values())

    @property
    def shapes(self) -> Shapes:
        avals = self.graph.avals
        return {name: jax.ShapeDtypeStruct(avals[at].shape, avals[at].dtype) for name, at in self.offered.items()}

    def known(self, leaves: Sequence[Any], entries: Sequence[Any], constants: Sequence[Any]) -> dict[Slot, Any]:
        """The values from which the graph can be evaluated."""
        slots = [*self.leaves, *self.entries.values(), *self.graph.constants]
        return dict(zip(slots, [*leaves, *entries, *constants], strict=True))

    def sources(self, slots: Sequence[Slot]) -> list[str]:
        """The entries that the given values are computed from."""
        upstream = self.graph.upstream(slots)
        return [name for name, slot in self.entries.items() if slot in upstream]


class _Reader(Mapping[str, Any]):
    """The data as a function sees it when some entries are not converted. Notes which are read."""

    def __init__(self, table: Table, values: dict[str, Any], read: list[str]) -> None:
        self._table, self._values, self._read = table, values, read

    def __getitem__(self, name: str) -> Any:
        if self._table.is_setting(name):
            return self._table[name]
        entry = self._table.entry(name)
        if not entry.is_numeric:
            raise InputError(
                f"data[{name!r}] holds values like {entry.values.flat[0]!r}, which are not real numbers. Code them as "
                f"numbers first, for example with np.unique(values, return_inverse=True)[1]."
            )
        if name not in self._read:
            self._read.append(name)
        return self._values[name] if name in self._values else jnp.zeros_like(_abstract(entry.values))

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._table else default

    def flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        """What `jit` and `vmap` see when a function passes its data on whole: the numeric entries."""
        names = tuple(name for name in self if self._table.entry(name).is_numeric)
        return [self[name] for name in names], names


def _unflatten(names: tuple[str, ...], values: Any) -> Any:
    return dict(zip(names, values, strict=True))


jax.tree_util.register_pytree_node(_Reader, _Reader.flatten, _unflatten)


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype in which a function sees an entry. JAX runs much of its narrow arithmetic in float32."""
    kind = np.dtype(dtype).kind
    return jax.dtypes.canonicalize_dtype(bool if kind == "b" else float if kind == "f" else int)


def trace(function: Callable[..., Any], what: str, structure: Structure, table: Table) -> Trace:
    """Trace `function(params, data)` in the precision that is in force. `what` names it in errors."""
    ready = [name for name in table if not table.is_setting(name) and table.is_ready(name)]
    shapes = {name: _abstract(table[name]) for name in ready} if len(ready) <= _MOST_OFFERED else {}
    while True:
        read: list[str] = []
        try:
            result = retrace(function, structure, table, shapes, read)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            explanation = _explain(error, function, what, structure, table)
            if explanation is None:
                raise
            raise InputError(explanation) from error
        if all(name in shapes for name in read):
            _keep_sparse(result, what, table)
            return result
        shapes |= {name: _abstract(table[name]) for name in read}


def _keep_sparse(traced: Trace, what: str, table: Table) -> None:
    """Make dense each sparse entry that anything but a plain matrix product reads."""
    graph = traced.graph
    for name, slot in traced.entries.items():
        for node in graph.nodes if isinstance(table[name], SparseRows) else ():
            axes, batch = node.params["dimension_numbers"] if node.name == "dot_general" else (([],), ([],))
            others = [
                other
                for other, at in traced.entries.items()
                if at in node.inputs and isinstance(table[other], SparseRows)
            ]
            if slot in node.inputs and (len(axes[0]) != 1 or batch[0] or len(others) > 1 or len(set(node.inputs)) == 1):
                table.make_dense(name, f"the {node.name} in {what}")
                break


def retrace(
    function: Callable[..., Any], structure: Structure, table: Table, shapes: Shapes, read: list[str] | None = None
) -> Trace:
    """Trace with entries of the given shapes."""

    def call(leaves: list[Any], entries: list[Any]) -> Any:  # a new function each time, so JAX has no cached trace
        values = dict(zip(shapes, entries, strict=True))
        if all(name in values or (table.is_setting(name) and isinstance(table[name], int)) for name in table):
            data: Mapping[str, Any] = {name: values[name] if name in values else table[name] for name in table}
        else:
            data = _Reader(table, values, [] if read is None else read)
        return function(structure.to_dict(leaves), data)

    dtype = working_dtype(float)
    leaves = [jax.ShapeDtypeStruct(leaf.spec.shape, dtype) for leaf in structure.leaves]
    jaxpr, output = jax.make_jaxpr(call, return_shape=True)(leaves, list(shapes.values()))
    graph = Graph(jaxpr)
    for name, slot in zip(shapes, graph.inputs[len(leaves) :], strict=True):
        if slot in graph.used and isinstance(table[name], SparseRows):
            graph.absorb_transposes(slot)
    if not table.traced and any(isinstance(value, jax.core.Tracer) for value in graph.constants.values()):
        raise InputError(f"The model reads a JAX tracer, but the drivers take concrete arrays. {TRACER_ADVICE}")
    if dtype == np.float64:
        restore_precision(graph, function)
    return Trace(graph, len(leaves), list(shapes), jax.tree.structure(output))


def _abstract(values: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(values.shape, working_dtype(values.dtype))


def _explain(
    error: Exception, function: Callable[..., Any], what: str, structure: Structure, table: Table
) -> str | None:
    """What to do about an error from a user's function, if it is one of the usual ones."""
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            f"{what} passes a parameter or data to NumPy or SciPy, which JAX cannot differentiate. Write jnp.exp for "
            "np.exp (import jax.numpy as jnp), jax.scipy for scipy, and jnp.asarray(array)[index] to index a NumPy "
            "array."
        )
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return (
            f"{what} uses a Python if, and, or, min or max on a parameter or data. Write jnp.where(condition, a, b), "
            "& and |, or jnp.minimum and jnp.maximum; declare bounds with jp.positive() or jp.interval()."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return f"{what} selects rows with a boolean mask. Keep every row, and write jnp.where(mask, a, b)."
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return (
            f"{what} needs a Python number where it has a parameter or data, as float(), int(), range() and the math "
            "module do. Write jnp.exp for math.exp, and pass a size as a Python int in the data or take it from .shape."
        )
    if (
        isinstance(error, AttributeError)
        and error.name in (*table, *structure.trees)
        and isinstance(error.obj, Mapping)
    ):
        return f"{what} gets its data and parameters as mappings: write [{error.name!r}] for .{error.name}."
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        name, known = error.args[0], [*table, *structure.trees]
        if name in known:
            return f"{what} looks for {name!r} in the wrong place: it is in {'data' if name in table else 'params'}."
        return f"{what} reads {name!r}, which is in neither the data nor the parameters. {suggest(name, known)}"
    if not isinstance(error, TypeError | ValueError | IndexError):
        return None
    read: list[str] = []
    try:
        retrace(function, structure, table, {}, read)
    except type(error):
        lengths = table.lengths(read)
    else:
        return None
    cause = str(error).splitlines()[0] if str(error) else type(error).__name__
    if "must have integer" in cause:
        cause += ". Group codes must have an integer dtype: use .astype(int)"
    if len(set(lengths.values())) > 1 and "shape" in cause:
        counts = name_some(f"data[{name!r}] has {length} rows" for name, length in lengths.items())
        cause = f"entries of unequal length? {counts}. JAX says: {cause}"
    shapes = [f"data[{name!r}] {table[name].shape}" for name in read]
    shapes += [f"params[{leaf.path!r}] {leaf.spec.shape}" for leaf in structure.leaves]
    return f"{what} failed: {cause.rstrip('.')}. The shapes are {name_some(shapes, 12)}."
