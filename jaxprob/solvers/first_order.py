"""Running GD, SGD and optax optimizers: rounds of compiled steps, with a look at the whole loss between them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprob.solvers import matrix_free, newton
from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import settings_for
from jaxprob.solvers.options import GD, SGD, Optax, StepSize
from jaxprob.solvers.protocols import L1, Log, Loss, Minibatches, Task
from jaxprob.solvers.sparse import face, off_zero
from jaxprob.solvers.updates import Anchor, Loop, anchored_step, optax_rule, plain_step, proximal_step

_LARGEST_METRIC = 1000  # parameters for which a dense Hessian is worth forming at every round
_FIRST_ROUND = 16
_MARGIN = 0.7  # of the tolerance, since a sample's Hessian may understate the distance

Draw = Callable[[int, int], np.ndarray] | None


def _batch_size_for(solver: GD | SGD | Optax, rows: int) -> int | None:
    if isinstance(solver, GD):
        return None
    if isinstance(solver, SGD) and solver.batch_size is None:
        return int(np.clip(rows // 100, 1, 256)) if solver.indices is None else int(solver.indices.shape[1])
    return solver.batch_size


def _steps_for(solver: GD | SGD | Optax, batches: Minibatches) -> int:
    if solver.max_steps is not None:
        return solver.max_steps
    if isinstance(solver, SGD) and solver.indices is not None:
        return len(solver.indices)
    return max(100 * batches.rows // (batches.batch_size or batches.rows), 100_000)


def run_first_order(solver: GD | SGD | Optax, task: Task) -> np.ndarray | None:
    loss, box, start, log, l1, rows, minibatches, seed = task
    batches = minibatches(_batch_size_for(solver, rows))
    log.max_steps = _steps_for(solver, batches)
    draw = _row_source(solver, batches, seed)
    average = isinstance(solver, SGD) and solver.average
    if not isinstance(solver, Optax) and solver.step_size is None and l1 is None:
        return _run_anchored(loss, batches, box, start, solver.tol, average, draw, log)

    # Each round doubles the steps so far, so a round's mean is that of the later half.
    ends = [log.max_steps]
    while ends[-1] > _FIRST_ROUND and (solver.tol is not None or len(ends) < 1 + average):
        ends.append(ends[-1] // 2)
    if average and len(ends) == 1:
        ends.append(ends[-1] // 2)
    is_free = isinstance(solver, Optax)
    if isinstance(solver, Optax):
        rule, position = optax_rule(solver.optimizer), box.to_free(np, start)
        memory = solver.optimizer.init(batches.to_tree(jnp.asarray(position)))
        memory = jax.tree.map(lambda part: jnp.asarray(part, jnp.result_type(part)), memory)

        def settings(first: int, count: int) -> Any:
            return np.array(batches.total_weight, batches.dtype)
    else:
        rule, position, memory = plain_step if l1 is None else proximal_step, start, None
        step_size, metric = solver.step_size, np.ones(len(start))
        if step_size is None:
            step_size, metric = _safe_steps(loss, batches, box, start if l1 is None else off_zero(l1, start))

        def settings(first: int, count: int) -> Any:
            rates = (_rates(step_size, first, count) / batches.total_weight).astype(batches.dtype)
            return (
                rates
                if l1 is None
                else (rates, metric.astype(batches.dtype), (l1.mask * l1.tiny).astype(batches.dtype))
            )

    loop, sample, x = Loop(batches, box, rule, log, draw, log.max_steps), loss.sample() or loss, start
    for end in sorted(set(ends) - {0}):
        position, mean, memory = loop.run(position, memory, settings, end - log.steps)
        x = box.from_free(np, position)[0] if is_free else mean if average else position
        if not _is_finite(box, x):
            return None
        x = box.clip(np, x)
        if solver.tol is not None and log.remaining:
            within, point = box, x if l1 is None else off_zero(l1, x)
            value, gradient = loss.gradient(point)
            if not np.isfinite(value):
                return None
            if l1 is not None:
                within, point, gradient, _ = face(box, l1, point, gradient)
            if _distance(sample, within, point, gradient, is_free)[0] <= _MARGIN * solver.tol or _hands_over(
                solver, l1, log
            ):
                break
    return x


def _safe_steps(loss: Loss, batches: Minibatches, box: Box, x: np.ndarray) -> tuple[StepSize, np.ndarray]:
    """A step size and a diagonal metric for proximal steps, from the largest curvature at the start."""
    free = ~box.held

    def product(v: np.ndarray) -> np.ndarray:
        return np.where(free, loss.product(x, v * free), 0)

    scale, vector = matrix_free.equilibrate(product, len(x)), np.random.default_rng(0).normal(size=len(x))
    for _ in range(20):  # the power method
        vector = product(vector / np.linalg.norm(vector) / scale) / scale
    largest = np.linalg.norm(vector) + (0 if batches.batch_size is None else 3 * len(x) / batches.batch_size)
    return float(batches.total_weight / largest), np.where(box.bounded, 0.0, scale**-2)


def _hands_over(solver: GD | SGD | Optax, l1: L1 | None, log: Log) -> bool:
    """With no step size given, proximal steps only find the support, and Newton steps on it finish."""
    return (
        l1 is not None
        and (isinstance(solver, Optax) or solver.step_size is None)
        and 4 * log.steps >= min(log.max_steps, 4000)
    )


def _is_finite(box: Box, x: np.ndarray) -> bool:
    return bool((np.isfinite(x) & (box.bounded | box.held | (abs(x) < box.upper))).all())


def _run_anchored(
    loss: Loss,
    batches: Minibatches,
    box: Box,
    start: np.ndarray,
    tol: float | None,
    average: bool,
    draw: Draw,
    log: Log,
) -> np.ndarray:
    """Short rounds in a metric that is measured afresh for each. A round that raises the loss is undone."""
    # A minibatch's curvature exceeds the mean's by about (parameters / rows), times a margin for heavy tails.
    dimension = min(loss.size, _LARGEST_METRIC)
    largest = 1.0 if batches.batch_size is None else 1 / (1 + 3 * dimension / batches.batch_size)
    length = 8 if loss.size <= _LARGEST_METRIC else 200
    if batches.batch_size is not None:
        length = max(int(8 / largest), batches.rows // (8 * batches.batch_size))
    loop, sample = Loop(batches, box, anchored_step, log, draw, length), loss.sample() or loss

    x, rate = box.from_free(np, box.to_free(np, start))[0], largest
    value, gradient = loss.gradient(x)
    distance, metric = _distance(sample, box, x, gradient, curved=True)
    while log.remaining and (tol is None or distance > _MARGIN * tol):
        anchor = Anchor(*(part.astype(batches.dtype) for part in (x, np.nan_to_num(gradient), rate * metric)))
        last, mean, _ = loop.run(box.to_free(np, x), None, lambda *_, a=anchor: a, min(length, log.remaining))
        trial = box.from_free(np, mean if average else last)[0]
        reached, slope = loss.gradient(trial) if np.isfinite(trial).all() else (np.nan, gradient)
        if reached <= value + 8 * loss.eps * abs(value) and np.isfinite(slope[~box.held]).all():
            x, value, gradient, rate = trial, reached, slope, min(2 * rate, largest)
            distance, metric = _distance(sample, box, x, gradient, curved=True)
        elif rate > 1e-30 or tol is None:
            rate /= 8
        else:
            break
    return x


def _distance(sample: Loss, box: Box, x: np.ndarray, gradient: np.ndarray, curved: bool) -> tuple[float, np.ndarray]:
    """The distance to the optimum in standard errors, and an inverse of the curvature in free coordinates."""
    gradient = np.where(box.held, 0, gradient)
    if sample.size > _LARGEST_METRIC:
        metric = matrix_free.free_scale(sample, box, x, gradient) ** -2
        free = ~box.pressed(x, gradient)
        return matrix_free.newton_step(sample, x, gradient, free, 50).decrement, metric
    value, _, hessian = sample.hessian(x)
    state = newton.begin(
        HOST,
        box,
        settings_for(sample, box, 0.0),
        x,
        np.float64(value),
        gradient,
        hessian,
        curved,
    )
    _, hessian, own = box.bend(np, x, gradient, state.hessian, box.inside(x))
    own = np.where(own > 0, own, 1.0)
    if not np.isfinite(hessian).all():
        return np.inf, np.eye(len(x))
    values, vectors = np.linalg.eigh(hessian / np.outer(own, own) + np.diag(np.diagonal(hessian) < own**2 / 2))
    root = vectors / np.sqrt(np.maximum(abs(values), sample.eps**0.7)) / own[:, None]
    metric = root @ root.T
    if curved and box.bounded.any():  # an optimum on a bound is infinitely far in straight lines; Newton lands on it
        pull = gradient * box.curve(np, x, box.inside(x))[0]
        crossing = ((state.trial <= box.lower) | (state.trial >= box.upper)) & ~box.held
        return (0.0 if crossing.any() and pull @ metric @ pull < 1e-2 else state.decrement), metric
    return state.decrement, metric


def _rates(step_size: StepSize, first: int, count: int) -> np.ndarray:
    if not callable(step_size):
        return np.full(count, step_size, float)
    try:
        return np.asarray(jax.vmap(step_size)(np.arange(first, first + count)), float)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # a schedule in plain Python
        return np.array([step_size(step) for step in range(first, first + count)], float)


def _row_source(solver: GD | SGD | Optax, batches: Minibatches, seed: int) -> Draw:
    size = batches.batch_size
    if size is None:
        return None
    if isinstance(solver, SGD) and solver.indices is not None:
        positions = batches.locate(solver.indices)
        return lambda first, count: positions[first : first + count]
    random = np.random.default_rng(seed)
    return lambda first, count: (random.random((count, size)) * batches.rows).astype(np.int64)
