"""The loss on a few rows at a time, as JAX code for the loops of first-order solvers."""

import contextlib
from collections.abc import Callable, Hashable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.sparse import SparseRows
from jaxprob.errors import InputError
from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, Program, pack
from jaxprob.tracing.fingerprint import fingerprint_call
from jaxprob.tracing.rows import ELEMENTWISE, DependentRows

_FETCHED_ELEMENTS = 2**19  # of data, for one call of a compiled loop
_MOST_STEPS = 2**14  # in one call, so that Ctrl-C is heard soon
_TINY_STEP = 2**11  # elements; beyond this, XLA's own matrix kernels win
_PLAIN = ELEMENTWISE | {
    *("broadcast_in_dim", "concatenate", "custom_jvp_call", "dot_general", "iota", "reduce_and", "reduce_max"),
    *("reduce_min", "reduce_or", "reduce_sum", "reshape", "slice", "squeeze", "transpose"),
}


class Minibatches:
    """An unbiased estimate of the whole loss from `batch_size` rows; with None, the whole loss itself."""

    def __init__(self, problem: Problem, batch_size: int | None) -> None:
        self.problem, self.batch_size, self.dtype = problem, batch_size, problem.dtype
        self.journal, self.rows, self.total_weight = (
            problem.journal,
            problem.row_count if problem.rows else 1,
            float(problem.n_obs or 1),
        )
        if batch_size is None and problem.parts is not None:
            raise InputError(
                "Data in parts takes Newton, LBFGS, SGD, or Optax with a batch_size, but no full-batch steps."
            )
        if batch_size is None:
            self.program, self._drawn, self._common = problem.program, [], place(problem.whole())
            return
        problem.require_independent("Minibatches")
        try:
            likelihood = problem.retrace(batch_size)
        except DependentRows as reason:
            raise InputError(f"This log_likelihood cannot be evaluated on a minibatch: {reason}.") from None
        self.program, self._drawn = Program(problem.layout, likelihood, problem.prior), problem.row_entries
        shared = [np.empty(0) if name in self._drawn else problem.table[name] for name in likelihood.entries]
        # The prior is shared among the batches of one pass, and the result scaled up to all rows.
        self._common = place(problem.inputs(likelihood, shared, None, share=batch_size / self.rows))

    @property
    def most_steps(self) -> int:
        """How many steps one call of a compiled loop should take at most."""
        if self.problem.parts is not None:  # each fetch is a pass over the data
            return int(np.clip(32 * _FETCHED_ELEMENTS // self._step_elements, 1, 16 * _MOST_STEPS))
        return int(np.clip(_FETCHED_ELEMENTS // self._step_elements, 1, _MOST_STEPS))

    def locate(self, indices: np.ndarray) -> np.ndarray:
        """The positions, among the rows that count, of the rows with these numbers."""
        table, parts = self.problem.table, self.problem.parts
        absent = (
            parts.absent
            if parts
            else np.delete(np.arange(table.source_length), [] if table.rows is None else table.rows)
        )
        positions = indices - np.searchsorted(absent, indices)
        if (wrong := np.isin(indices, absent) | (positions < 0) | (positions >= self.rows)).any():
            raise InputError(f"indices has {indices[wrong][0]}, but that row is not in the data, or was dropped.")
        return positions

    def fetch(self, indices: np.ndarray | None) -> Inputs:
        """The data for a run of steps, given the rows of each."""
        if indices is None:
            return self._common
        columns, weights = (self.problem.parts or self.problem.counted()).take(indices)
        entries = tuple(
            to_working(columns[name]) if name in self._drawn else shared
            for name, shared in zip(self.program.likelihood.entries, self._common.entries, strict=True)
        )
        return self._common._replace(entries=entries, weights=None if weights is None else to_working(weights))

    def value(self, x: Array, data: Inputs, step: Array) -> Array:
        if self.batch_size is None:
            return self.program.loss(x, data)[0]

        def pick(values: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(values, step, keepdims=False, allow_negative_indices=False)

        names = self.program.likelihood.entries
        entries = tuple(
            jax.tree.map(pick, v) if name in self._drawn else v for name, v in zip(names, data.entries, strict=True)
        )
        batch = data._replace(entries=entries, weights=None if data.weights is None else pick(data.weights))
        return self.program.loss(x, batch)[0] / data.scalars[0]

    def gradient(self, x: Array, data: Inputs, step: Array) -> tuple[Array, Array]:
        gradient, (value, _) = self.program.gradient(lambda point: (self.value(point, data, step), None), x)
        return value, gradient

    def jumps(self, x: Array, offsets: Array, data: Inputs) -> Array:
        return self.program.jumps(x, offsets, data)

    def compile(self, key: Hashable | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Compile a function that reads nothing but this loss; with no `key`, one that may read anything."""
        if key is None:
            return runtime.compiled(("loop", fingerprint_call(function, *arguments)), function, *arguments)
        is_dense = not any(isinstance(values, SparseRows) for values in self.problem.counted().columns.values())
        is_tiny = (
            is_dense and self._step_elements <= _TINY_STEP and self.program.operations <= _PLAIN and runtime.on_cpu()
        )
        key = ("loop", key, self.program.key, self.batch_size)
        if is_tiny:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA refuses the hint for some operations
                return runtime.compiled(key, runtime.as_one_kernel(function), *arguments)
        return runtime.compiled(key, function, *arguments)

    @property
    def _step_elements(self) -> int:
        graph = self.program.likelihood.graph
        entries = {slot: self.problem.table[name] for name, slot in self.program.likelihood.entries.items()}
        shares = {slot: 4 * v.size / prod(v.shape) for slot, v in entries.items() if isinstance(v, SparseRows)}
        return max(
            self.problem.layout.size, *(int(prod(graph.shape(slot)) * shares.get(slot, 1)) for slot in graph.used)
        )

    def to_tree(self, x: Array) -> dict[str, Any]:
        """The coordinates in the shape of the parameters. Held leaves are left out."""
        layout = self.problem.layout
        parts = [
            None if held is None else x[span].reshape(leaf.spec.shape if leaf.spec.domain.elementwise else -1)
            for leaf, span, held in layout.places
        ]
        return {name: tree for name, tree in layout.structure.to_dict(parts).items() if jax.tree.leaves(tree)}

    def from_tree(self, tree: dict[str, Any]) -> Array:
        names = self.problem.structure.trees
        return pack(jnp.zeros(0), *jax.tree.leaves([tree[name] for name in names if name in tree]))
