"""The traceable core: an optimum that composes with jit, vmap and grad."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.errors import InputError
from jaxprob.fitting.group_kernel import unpack
from jaxprob.fitting.single import check_indices
from jaxprob.model import Model, require_model
from jaxprob.objective import runtime
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, Program
from jaxprob.parameters.overrides import Coupled, override
from jaxprob.solvers.box import Box
from jaxprob.solvers.compiled import run_group
from jaxprob.solvers.state import Settings

_MAX_STEPS = 1000
_DIGITS = 0.9  # no standard errors are given, so the Hessian need only be definite


def argmax(
    model: Model, data: Any, *, init: Mapping[str, Any] | None = None, fixed: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Array]:
    """The MAP (the MLE, without a prior) as JAX arrays in the caller's precision, and whether it converged.

    It works under `jit`, `vmap` and `grad` in any order. Derivatives, in the data, in `fixed` values and in
    anything that the model's functions close over, are those of the optimum itself, by the implicit function
    theorem. They mean nothing where `converged` is False. Traced data cannot be checked for bad values.

    >>> import jaxprob as jp
    >>> data = {"X": jnp.array([[1.0], [2.0]]), "y": jnp.array([1.0, 3.0])}
    >>> def slope(lam):
    ...     return jp.argmax(jp.models.ridge(intercept=False), data, fixed={"lam": lam})[0]["w"][0]
    >>> print(f"{jax.grad(slope)(2.0):.4f}")
    -0.1429
    """
    require_model(model)
    init, fixed = init or {}, fixed or {}
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        problem = Problem(model, data, use_prior=True, init=init, fixed=fixed, traced=True)
        problem.scan()
        layout, inputs = problem.layout, problem.whole()
        if not any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(inputs)):
            with jax.ensure_compile_time_eval():
                check_indices(problem)
        try:
            start, held = override(
                jnp, layout, init, fixed, (), lambda v: v if isinstance(v, jax.core.Tracer) else None
            )
        except Coupled as error:
            raise InputError(f"{error} cannot be traced, unless it holds the whole of that parameter.") from None
        box = Box.between(layout.lower, layout.upper, problem.dtype)
        solve = runtime.jitted(
            ("argmax", problem.program.key, layout.pinned.tobytes(), box.bounded.any()),
            functools.partial(_solve, problem.program.without_constants(), bool(box.bounded.any())),
        )
        start, held = start.astype(problem.dtype), held.astype(problem.dtype)
        x, converged = solve(jax.tree.map(lambda a: a.astype(problem.dtype), box), start, inputs._replace(held=held))
        return layout.structure.to_dict(layout.to_leaves(jnp, x, held)), converged


def _solve(program: Program, is_bounded: bool, open_box: Box, start: Array, inputs: Inputs) -> tuple[Array, Array]:
    pinned, size = program.layout.pinned, len(start)
    if pinned.all():
        return start, jnp.isfinite(program.loss(start, inputs)[0])
    box, first = open_box.place(jnp, jax.lax.stop_gradient(start), pinned)
    settings = Settings(1e-9, float(jnp.finfo(start.dtype).eps), is_bounded or bool(pinned.any()))
    constant = jax.lax.stop_gradient(inputs)

    def evaluate(points: Array) -> tuple[Array, Array, Array, Array]:
        return unpack(program.curvature_kernel(points[0], jnp.eye(size, dtype=start.dtype), constant)[None], size)

    ending = run_group(evaluate, jax.tree.map(lambda a: a[None], box), settings, first[None], _MAX_STEPS, 0, _DIGITS)
    found, on_bound = jax.lax.stop_gradient(ending.x[0]), ending.on_bound[0]

    def optimality(x: Array) -> Array:
        gradient = program.gradient(lambda point: program.loss(point, inputs), x)[0]
        return jnp.where(pinned, x - start, jnp.where(on_bound, x - found, gradient))

    def solve_linear(product: Any, right: Array) -> Array:
        matrix = jax.jacfwd(product)(right)
        scale = jnp.sqrt(abs(jnp.diagonal(matrix)))
        return jnp.linalg.solve(matrix / (scale[:, None] * scale), right / scale) / scale

    x = jax.lax.custom_root(optimality, found, lambda _, x: x, solve_linear)
    bound = jnp.where((found <= box.lower) & (box.floor > -np.inf), box.floor, box.ceiling)
    return jnp.where(on_bound & box.bounded, bound, x), ending.is_sound[0]
