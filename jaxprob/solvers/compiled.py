"""The Newton step and the convergence check inside one compiled loop, for a group of fits at once.

This settles the fits that are plainly sound: stationary, with a well-conditioned Hessian that holds steady.
Any other is handed back, with where it got to, for the host's diagnosis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.solvers import newton
from jaxprob.solvers.backend import Backend
from jaxprob.solvers.box import Box
from jaxprob.solvers.geometry import is_near_identity, nudge
from jaxprob.solvers.limits import COLLAPSED, find_diverging, snap
from jaxprob.solvers.state import Exit, Settings, State, blank, has_witness, slack

_SMALL = 16  # parameters; below this, arithmetic across the group beats a library call per member
_MEMBERS = "jaxprob members"
_PATIENCE = 3  # steps that a group waits for its last eighth

# (points of the group) -> losses, log-likelihoods, gradients, Hessians
Evaluate = Callable[[Array], tuple[Array, Array, Array, Array]]


class Ending(NamedTuple):
    """How each member ended. An `exit` of RUNNING means that the group did not wait for it."""

    is_sound: Any
    exit: Any
    steps: Any
    value: Any
    log_likelihood: Any
    x: Any
    on_bound: Any
    root: Any
    peak: Any
    last_step: Any
    history: Any


def _when(test: Array, change: Callable[[Any], Any], value: Any) -> Any:
    # With a test that differs by member, a cond would always run both branches.
    is_needed = jax.lax.psum(test.astype("int32"), _MEMBERS) > 0
    return jax.lax.cond(is_needed, lambda: _select(test, change(value), value), lambda: value)


def _select(test: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(test, x, y), a, b)


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, a batched LAPACK call waits for XLA's threads, which deadlocks once each of them is in such a call."""
    return functools.partial(
        jax.lax.platform_dependent, cpu=jax.custom_batching.sequential_vmap(function), default=function
    )


def _eigh(matrix: Array, is_needed: Array) -> tuple[Array, Array]:
    def decompose(matrix: Array, is_needed: Array) -> Any:
        vectors, values = jax.lax.cond(
            is_needed,
            lambda: jax.lax.linalg.eigh(matrix, symmetrize_input=False),
            lambda: (0 * matrix, 1 + 0 * matrix[0]),
        )
        return values, vectors

    return _one_at_a_time(decompose)(matrix, is_needed)  # type: ignore[no-any-return,unused-ignore]


def _whiten(matrix: Array) -> Array:
    size = len(matrix)

    def by_library(matrix: Array) -> Array:
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.lax.linalg.triangular_solve(factor, jnp.eye(size, dtype=matrix.dtype), left_side=True, lower=True)

    if size > _SMALL:
        return jnp.asarray(_one_at_a_time(by_library)(matrix))

    def eliminate(j: Array, both: Array) -> Array:
        """One step of the elimination that turns [A | I] into [L' | inverse of L]."""
        row = jax.lax.dynamic_index_in_dim(both, j, keepdims=False, allow_negative_indices=False)
        row = row * jax.lax.rsqrt(jax.lax.dynamic_index_in_dim(row, j, allow_negative_indices=False))
        at = jnp.arange(size)[:, None]
        return jnp.where(at == j, row, both - jnp.where(at > j, row[:size, None], 0) * row)

    return jax.lax.fori_loop(0, size, eliminate, jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1))[
        :, size:
    ]


COMPILED = Backend(
    xp=jnp,
    when=_when,
    loop=jax.lax.while_loop,
    select=_select,
    apply=lambda matrix, vector: (matrix * vector).sum(axis=-1),
    whiten=_whiten,
    eigh=_eigh,
)


def run_group(
    evaluate: Evaluate, boxes: Box, settings: Settings, starts: Array, max_steps: Any, recorded: int, digits: float
) -> Ending:
    """`boxes` and `starts` have a leading axis of members. The first `recorded` losses of each are kept.

    A sound member's Hessian loses at most the share `digits` of the working precision to its conditioning.
    """
    count = len(starts)
    sizes = jnp.where(boxes.bounded | boxes.held, 0, abs(starts))

    def tell(box: Box, size: Array, state: State, *evaluated: Array) -> State:
        return newton.tell(COMPILED, box, settings._replace(sizes=size), state, *evaluated)

    def is_busy(carry: Any) -> Array:
        _, _, _, running, waited = carry
        return running.any() & (waited <= _PATIENCE)

    def one_pass(carry: Any) -> Any:
        """First the descent; then, if some member has no witness, one more evaluation that provides it."""
        state, log_likelihood, history, running, _, passes = carry

        def advance(carry: Any) -> Any:
            state, log_likelihood, history, running, waited = carry
            value, likelihood, gradient, hessian = evaluate(state.trial)
            told = jax.vmap(tell, axis_name=_MEMBERS)(boxes, sizes, state, value, gradient, hessian)
            told = _select(passes > 0, state._replace(witness=hessian, witness_distance=0 * value + jnp.inf), told)
            log_likelihood = jnp.where(running & (passes == 0) & (told.rejections == 0), likelihood, log_likelihood)
            state = jax.vmap(_select)(running, told, state)
            if recorded:  # running members are all at the same step
                at = jnp.where(running & (passes == 0), state.steps - 1, -1).max()
                history = jax.lax.dynamic_update_index_in_dim(history, state.value, jnp.where(at < 0, recorded, at), 0)
            running &= (state.exit == int(Exit.RUNNING)) & (state.steps < max_steps) & (passes == 0)
            return state, log_likelihood, history, running, waited + (8 * running.sum() <= count)

        state, log_likelihood, history, _, _ = jax.lax.while_loop(
            is_busy, advance, (state, log_likelihood, history, running, 0)
        )
        verdict, nudged = jax.vmap(lambda box, state: _check(box, settings, state, digits))(boxes, state)
        unwitnessed = verdict[0] & ~has_witness(state)
        state = state._replace(trial=jnp.where(unwitnessed[:, None], nudged, state.trial))
        return state, log_likelihood, history, unwitnessed, verdict, passes + 1

    state = jax.vmap(lambda x: blank(COMPILED, x, settings.bounded))(starts)
    nobody, history = jnp.zeros(count, bool), jnp.zeros((recorded + 1, count), starts.dtype)
    carry = state, state.value, history, ~nobody, (nobody, nobody, starts, starts > 0, state.hessian), 0
    state, log_likelihood, history, _, (is_proper, is_steady, x, on_bound, root), _ = jax.lax.while_loop(
        lambda carry: carry[3].any() & (carry[5] < 2), one_pass, carry
    )
    is_sound = is_proper & is_steady
    exit_ = jnp.where(
        (state.exit == int(Exit.RUNNING)) & (state.steps >= max_steps), int(Exit.OUT_OF_STEPS), state.exit
    )
    x = jnp.where(is_sound[:, None], x, state.x)
    results = state.steps, state.value, log_likelihood, x, on_bound, root, state.peak, state.last_step
    return Ending(is_sound, exit_, *results, history[:recorded].T)


def _check(box: Box, settings: Settings, state: State, digits: float) -> tuple[tuple[Array, ...], Array]:
    """Whether the point is a proper minimum; whether the witness agrees; the estimate, its bounds and its root.

    Also returns the point at which a witness could be had.
    """
    be, eps, x, free = COMPILED, settings.eps, state.x, jnp.ones(len(state.x), bool)
    is_proper = (state.decrement <= slack(be, state, settings.tol, eps)) & (state.rounding < COLLAPSED)
    is_proper &= (state.exit == int(Exit.STATIONARY)) | (state.exit == int(Exit.STALLED))
    if settings.bounded:
        x, snapped = snap(be, box, state, eps)
        free = ~box.pressed(state.x, state.gradient) & ~snapped
        is_proper &= ~find_diverging(be, box, state).any()
    both, identity = free[:, None] & free, jnp.eye(len(x), dtype=x.dtype)
    own = jnp.where(free, jnp.sqrt(abs(jnp.diagonal(state.hessian))), 1)
    whitener = _whiten(jnp.where(both, state.hessian / (own[:, None] * own), identity))
    is_proper &= (whitener**2).sum() < eps**-digits
    root = jnp.where(both, whitener.T / own[:, None], 0)
    gradient = jnp.where(free, state.gradient, 0)
    whitened = root.T @ jnp.where(both, state.witness, 0) @ root + identity * ~free
    estimate = box.clip(jnp, x - be.apply(root, be.apply(root.T, gradient)))
    verdict = is_proper, is_near_identity(be, whitened, 2), estimate, ~free & ~box.held, root
    return verdict, box.clip(jnp, state.x + nudge(be, gradient, root, eps)[0])
