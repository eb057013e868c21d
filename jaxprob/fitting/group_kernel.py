"""The compiled code that fits one piece of a cohort: a group of members, side by side."""

import functools
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.fitting.cohorts import Cohort, Piece
from jaxprob.fitting.doubts import Doubts
from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.predictor_hessian import predictor_kernel
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, Program
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box
from jaxprob.solvers.compiled import Ending, run_group
from jaxprob.solvers.state import Settings
from jaxprob.tracing.predictors import find_cut
from jaxprob.tracing.rows import DependentRows

MOST_STEPS = 100  # in the compiled loop; a member that needs more goes on alone
# Elements in a group's largest array: in cache on a CPU, and enough to fill the cores of an accelerator.
GROUP_ELEMENTS = {"cpu": 2**17, "accelerator": 2**27}
LARGEST_GROUP = {"cpu": 128, "accelerator": 2**17}
_USUAL_STEPS = 10  # of the history, which are always copied to the host
_FEW_COLUMNS = 8  # up to which a library's matrix product is the slowest way to X'DX
_SHORT_GRAPH = 64  # operations; with so few, the solver is most of what is compiled
_DIGITS = 0.6  # the share of them that conditioning may cost a Hessian, before the host measures it better


def hessian_kernel(problem: Problem) -> tuple[Callable[[Array, Inputs], Array], int]:
    """One fit's packed loss, gradient and Hessian, and the elements in the largest array on the way."""
    program, size = problem.program, problem.layout.size
    if size > 2 and problem.rows and problem.row_entries:
        try:
            _, axes = problem.resize(problem.rows)
            cut = find_cut(problem.likelihood.graph, axes, program.estimated)
            columns = sum(problem.likelihood.graph.shape(p.coefficients)[p.feature_axis] for p in cut.predictors)
            narrow = [p.width for p in cut.predictors] == [1] and columns <= _FEW_COLUMNS
            if cut.predictors and 2 * cut.width < size and (narrow or cut.width > 1 or size > _FEW_COLUMNS):
                kernel = functools.partial(predictor_kernel, program, cut, axes, narrow=narrow)
                return kernel, program.largest_value * max(cut.width, size // 2)
        except DependentRows:
            pass
    return lambda x, inputs: program.curvature_kernel(
        x, jnp.eye(size, dtype=x.dtype), inputs
    ), program.largest_value * size


def unpack(packed: Array, size: int) -> tuple[Array, Array, Array, Array]:
    """Loss, log-likelihood, gradient and Hessian."""
    return (
        packed[..., 0],
        packed[..., 1],
        packed[..., 2 : 2 + size],
        packed[..., 2 + size :].reshape(*packed.shape[:-1], size, size),
    )


class GroupKernel:
    """Fits `group` members of a cohort in each call. The group's size depends on one fit's, not on their number."""

    def __init__(self, cohort: Cohort, layout: Layout, box: Box, tol: float, max_steps: int) -> None:
        self.cohort, self.layout, self.box, problem = cohort, layout, box, cohort.problem
        self._hessian, elements = hessian_kernel(problem)
        self._limits = np.array([tol, min(max_steps, MOST_STEPS)], problem.dtype)
        self._varying = list(cohort.fetch(cohort.members[:1]).entries)
        kind = "cpu" if runtime.on_cpu() else "accelerator"
        elements = max(elements, 4 * layout.size**2, *(prod(problem.table[name].shape) // 2 for name in self._varying))
        self.group = 1 << (int(np.clip(GROUP_ELEMENTS[kind] // elements, 1, LARGEST_GROUP[kind])).bit_length() - 1)
        if kind == "accelerator":
            self.group = min(self.group, 1 << (len(cohort.members) - 1).bit_length())
        shared = [np.empty(0) if name in self._varying else problem.table[name] for name in problem.likelihood.entries]
        self._shared = place(
            problem.inputs(problem.likelihood, shared, problem.weights),
            runtime.default_device() if problem.devices else None,
        )
        self._is_bounded = bool((box.bounded | layout.pinned).any())
        self.doubts = Doubts.of(problem)
        self._executables: dict[str, Any] = {}

    def compile(self) -> None:
        self._call("fit", self._fit, self._padded(self.cohort.members), run=False)

    def fit(self, members: np.ndarray) -> tuple[Ending, Piece]:
        """How the members ended, and their weights. If all are sound, there is no peak or last step."""
        (ending, long_history), piece = self._call("fit", self._fit, self._padded(members))

        def collect(part: Array) -> np.ndarray:
            return np.asarray(part, np.float64 if part.dtype.kind == "f" else None)[: len(members)]

        # Copying from an accelerator costs as much as fitting, so what is seldom needed stays there.
        if collect(ending.is_sound).all():
            ending = ending._replace(peak=None, last_step=None)
        if (steps := collect(ending.steps).max()) > _USUAL_STEPS:
            ending = ending._replace(history=long_history)
        ending = jax.tree.map(collect, ending)
        return ending._replace(history=ending.history[:, :steps]), jax.tree.map(
            lambda a: a[: len(members)], piece._replace(entries={})
        )

    def influences(self, members: np.ndarray, x: np.ndarray, root: np.ndarray) -> np.ndarray:
        """For each member, the slope of each row's log-likelihood along each column of its root."""
        more = [to_working(np.resize(a, (self.group, *a.shape[1:]))) for a in (x, root.swapaxes(-1, -2))]
        slopes, _ = self._call("influence", self._influences, self._padded(members), *more)
        return np.asarray(slopes, np.float64)[: len(members)]

    def _padded(self, members: np.ndarray) -> np.ndarray:
        return members[: self.group] if len(members) >= self.group else np.resize(members, self.group)

    def _call(
        self, name: str, function: Callable[..., Any], members: np.ndarray, *more: Any, run: bool = True
    ) -> tuple[Any, Piece]:
        piece, problem = self.cohort.fetch(members), self.cohort.problem
        mass = np.full(len(members), problem.n_obs) if piece.weights is None else piece.weights.sum(axis=1)
        own = np.column_stack([self.layout.start[members], self.layout.held[members], np.maximum(mass, 1)])
        varying = jax.tree.map(to_working, (own, [piece.entries[name] for name in self._varying], piece.weights))
        if self.cohort.problem.devices:  # the data may be on another
            varying = place(varying, runtime.default_device())
        arguments = varying, self._shared, to_working(np.stack(self.box)), self._limits, *more
        if name not in self._executables:
            slots = tuple(problem.likelihood.entries[name] for name in self._varying)
            effort = "lean" if len(problem.likelihood.graph.nodes) <= _SHORT_GRAPH else "full"
            key = "group", name, problem.program.key, slots, self._is_bounded
            self._executables[name] = runtime.compiled(
                (key, self.layout.pinned.tobytes()), function, *arguments, effort=effort
            )
        return self._executables[name](*arguments) if run else None, piece

    def _inputs(self, varying: Any, shared: Inputs) -> Inputs:
        """One member's."""
        (own, entries, weights), size = varying, self.layout.size
        chosen = dict(zip(self._varying, entries, strict=True))
        names = self.cohort.problem.likelihood.entries
        return shared._replace(
            held=own[size:-1],
            entries=tuple(chosen.get(name, other) for name, other in zip(names, shared.entries, strict=True)),
            weights=shared.weights if weights is None else weights,
            scalars=shared.scalars.at[1].set(own[-1]),
        )

    def _fit(self, varying: Any, shared: Inputs, bounds: Array, limits: Array) -> tuple[Ending, Array]:
        size = self.layout.size
        boxes, starts = jax.vmap(lambda own: Box(*bounds).place(jnp, own[:size], self.layout.pinned))(varying[0])

        def evaluate(points: Array) -> tuple[Array, Array, Array, Array]:
            return unpack(jax.vmap(lambda x, mine: self._hessian(x, self._inputs(mine, shared)))(points, varying), size)

        settings = Settings(limits[0], float(jnp.finfo(starts.dtype).eps), self._is_bounded)
        ending = run_group(evaluate, boxes, settings, starts, limits[1], MOST_STEPS, _DIGITS)
        return ending._replace(history=ending.history[:, :_USUAL_STEPS]), ending.history

    def _influences(
        self, varying: Any, shared: Inputs, bounds: Array, limits: Array, x: Array, directions: Array
    ) -> Array:
        program: Program = self.cohort.problem.program
        return jax.vmap(lambda mine, at, along: program.influence_kernel(at, along, self._inputs(mine, shared)))(
            varying, x, directions
        )
