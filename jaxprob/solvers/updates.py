"""The update rules of first-order solvers, and the compiled loop that applies one."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Log, Minibatches

# (loss, box, position, memory, settings, data, step) -> (position, memory, loss before the step)
Rule = Callable[[Minibatches, Box | None, Array, Any, Any, Any, Array], tuple[Array, Any, Array]]


_SAVING_INTERVAL = 2.0  # seconds


class Anchor(NamedTuple):
    """A point where the whole gradient is known, and the metric there."""

    x: Any
    gradient: Any
    metric: Any  # turns a gradient into a step, in free coordinates: a matrix, or its diagonal


def to_point(box: Box | None, z: Array) -> tuple[Array, Any]:
    """`Box.from_free`, where a box without bounds is None so that a step pays nothing for it."""
    return (z, 1.0) if box is None else box.from_free(jnp, z)


def plain_step(loss: Minibatches, box: Box | None, x: Array, memory: Any, rates: Array, data: Any, step: Array) -> Any:
    """The textbook step, in the user's coordinates, cut off at the bounds."""
    value, gradient = loss.gradient(x, data, step)
    x = x - jax.lax.dynamic_index_in_dim(rates, step, keepdims=False, allow_negative_indices=False) * gradient
    return x if box is None else jnp.where(box.held, box.lower, box.clip(jnp, x)), memory, value


def proximal_step(
    loss: Minibatches,
    box: Box | None,
    x: Array,
    memory: Any,
    settings: tuple[Array, Array, Array],
    data: Any,
    step: Array,
) -> Any:
    """`plain_step` on the smooth part, then soft thresholding. `offsets` is tiny where there is an L1 weight."""
    rates, metric, offsets = settings
    rate = metric * jax.lax.dynamic_index_in_dim(rates, step, keepdims=False, allow_negative_indices=False)
    point, weights = jnp.where(x == 0, offsets, x), loss.jumps(x, offsets, data)
    value, gradient = loss.gradient(point, data, step)
    x = x - rate * (gradient - weights * jnp.sign(point))
    x = jnp.where(abs(x) <= rate * weights, 0.0, x - rate * weights * jnp.sign(x))
    return x if box is None else jnp.where(box.held, box.lower, box.clip(jnp, x)), memory, value


def anchored_step(
    loss: Minibatches, box: Box | None, z: Array, memory: Any, anchor: Anchor, data: Any, step: Array
) -> Any:
    """A preconditioned step. On a minibatch, the same rows' gradient at the anchor cancels the noise (SVRG)."""
    x, slope = to_point(box, z)
    value, gradient = loss.gradient(x, data, step)
    if loss.batch_size is not None:
        gradient += anchor.gradient - loss.gradient(anchor.x, data, step)[1]
    gradient = gradient if box is None else jnp.where(box.held, 0.0, gradient * slope)
    return (z - (anchor.metric @ gradient if anchor.metric.ndim == 2 else anchor.metric * gradient), memory, value)


def optax_rule(optimizer: Any) -> Rule:
    import optax  # slow to import

    update = optax.with_extra_args_support(optimizer).update

    def optax_step(
        loss: Minibatches, box: Box | None, z: Array, memory: Any, weight: Array, data: Any, step: Array
    ) -> Any:
        def mean_loss(tree: Any) -> Array:
            return jnp.asarray(loss.value(to_point(box, loss.from_tree(tree))[0], data, step) / weight)

        x, slope = to_point(box, z)
        value, gradient = loss.gradient(x, data, step)
        tree = loss.to_tree(jnp.where(slope != 0, gradient * slope / weight, 0.0))
        change, memory = update(tree, memory, loss.to_tree(z), value=value / weight, grad=tree, value_fn=mean_loss)
        return z + loss.from_tree(change), memory, value

    return optax_step


class Loop:
    """Applies a rule many times in each call of compiled code, with rows from `draw(first step, count)`."""

    def __init__(
        self,
        loss: Minibatches,
        box: Box,
        rule: Rule,
        log: Log,
        draw: Callable[[int, int], np.ndarray] | None,
        length: int,
    ) -> None:
        """`length` is the most steps that one run will take."""
        self.loss, self.rule, self.log, self.draw = loss, rule, log, draw
        self.box = Box(*(part.astype(loss.dtype) for part in box)) if (box.bounded | box.held).any() else None
        self.length = min(loss.most_steps, 1 << max(length - 1, 0).bit_length())
        self._executable: Any = None

    def run(
        self, position: np.ndarray, memory: Any, settings: Callable[[int, int], Any], count: int
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """The position after `count` steps, the mean of the positions on the way, and the rule's memory."""
        carry: Any = position.astype(self.loss.dtype), memory
        total, first, before = np.zeros(len(position)), self.log.steps, len(self.log.values)
        journal, done, saved = self.loss.journal, 0, time.monotonic() - _SAVING_INTERVAL
        question = "steps", first, count, carry, settings(first, self.length) if journal else None
        if journal is not None and (found := journal.read(question)) is not None:
            total, values, points, *leaves = found
            resumed, done = jax.tree.unflatten(jax.tree.structure(carry), leaves), len(values)
            carry = resumed if first else carry
            self.log.record(points, values)
        waiting: Any = None
        for start in range(first, first + count, self.length):
            steps = min(self.length, first + count - start)
            rows = None
            if self.draw is not None:
                rows = np.zeros((self.length, self.loss.batch_size or 0), np.int64)
                rows[:steps] = self.draw(start, steps)
            if 0 < start < first + done:
                continue
            arguments = *carry, settings(start, self.length), self.loss.fetch(rows), self.box, np.int32(steps)
            if self._executable is None:
                known = self.rule in (plain_step, proximal_step, anchored_step)
                key = (self.rule, self.length, self.log.keep_iterates) if known else None
                self._executable = self.loss.compile(key, self._steps, *arguments)
            *parts, results = self._executable(*arguments)
            carry = tuple(parts)
            if journal is not None and not start:  # the first steps are always taken, to show that the rule is the same
                journal.require_same("optimizers or step sizes", carry)
                if done:
                    carry = resumed
                    continue
            # Reading one call behind lets the next rows be fetched while this one runs.
            total += self._record(*waiting) if waiting else 0
            waiting = steps, *results
            if journal is not None and (start + steps == first + count or time.monotonic() > saved + _SAVING_INTERVAL):
                total, waiting, log = total + self._record(*waiting), None, self.log
                points = np.concatenate([np.empty((0, len(total))), *log.iterates[before:]])
                journal.write(question, [total, np.concatenate(log.values[before:]), points, *jax.tree.leaves(carry)])
                saved = time.monotonic()
        total += self._record(*waiting) if waiting else 0
        return np.asarray(carry[0], float), total / max(count, 1), carry[1]

    def _record(self, steps: int, total: Array, values: Array, points: Array) -> np.ndarray:
        self.log.record(np.asarray(points)[:steps], np.asarray(values)[:steps])
        return np.asarray(total)

    def _steps(self, position: Array, memory: Any, settings: Any, data: Any, box: Box | None, steps: Array) -> Any:
        def body(step: Array, carry: Any) -> Any:
            def put(record: Array, item: Array) -> Array:
                return jax.lax.dynamic_update_index_in_dim(record, item, step, 0, allow_negative_indices=False)

            position, memory, (total, values, points) = carry
            position, memory, value = self.rule(self.loss, box, position, memory, settings, data, step)
            if self.log.keep_iterates:
                points = put(
                    points, position if self.rule in (plain_step, proximal_step) else to_point(box, position)[0]
                )
            return position, memory, (total + position, put(values, value), points)

        points = jnp.zeros((self.length * self.log.keep_iterates, len(position)), position.dtype)
        results = jnp.zeros_like(position), jnp.zeros(self.length, position.dtype), points
        return jax.lax.fori_loop(0, steps, body, (position, memory, results))
