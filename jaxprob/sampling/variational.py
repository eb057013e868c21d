"""Variational inference: blackjax's Gaussian families, fitted in rounds until they stop changing.

Each round runs Adam from a standard normal in the frame of the Gaussian so far, so that step sizes and the stopping
rule are in standard deviations, whatever the units of the data. Its result is the average of its later iterates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.sampling.density import Density, Given
from jaxprob.sampling.frames import Frame
from jaxprob.sampling.streams import wrap_key

MOST_STEPS = 30_000
_DRAWS = 8  # per step
_PIECE = 50  # steps per call, between which Ctrl-C is seen
_FIRST_STEPS, _FIRST_RATE = 200, 0.1  # of a round; the rate halves, and the steps double, when noise outweighs progress
_LAST_RATE = 0.025  # the bias of a larger one can pass for convergence
_TOLERANCE = 0.03  # on a round's change in the means, in standard deviations, and in the logs of those


class Fitted(NamedTuple):
    gaussian: Frame
    steps: int
    converged: bool


def fit_gaussian(
    density: Density, first: Frame, pace: np.ndarray, random: np.random.Generator, report: Callable[[int], None]
) -> Fitted:
    """The Gaussian that maximises the ELBO: full-rank or mean-field, as `first` is.

    `pace` is a root of a guess at the posterior's covariance, along which the mean moves. Mean-field deviations are
    too short for that on a ridge.
    """
    size, is_full = density.size, first.root.ndim == 2
    gaussian, rate, length, steps = first, _FIRST_RATE, _FIRST_STEPS, 0
    haste, previous = np.ones(size), np.zeros(2 * size)
    kernel, state = _compile_piece(density, first, pace)
    while steps < MOST_STEPS:
        stride = pace * haste
        own = gaussian.root
        relative = np.linalg.solve(own, stride) if is_full else (stride.T / own).T
        moving, averages = state, []
        for _ in range(length // _PIECE):
            key = random.integers(2**32, size=2, dtype=np.uint32)
            moving, average = jax.tree.map(np.asarray, kernel(key, moving, gaussian, relative, np.array(rate)))
            averages.append(average)
            report(steps := steps + _PIECE)
        mean, scales = (
            np.mean(part, axis=0, dtype=float) for part in zip(*averages[len(averages) // 2 :], strict=True)
        )
        moved = Frame(gaussian.locate(mean), own @ _cholesky(scales, size) if is_full else own * np.exp(scales))
        if not (np.isfinite(moved.centre + moved.spread).all() and moved.spread.all()):
            break
        # On a ridge the mean is known only to within the ridge's length.
        travel = np.linalg.solve(relative, mean) if relative.ndim == 2 else mean / relative
        change = np.concatenate([travel * haste if pace.ndim == 2 and not is_full else mean, scales[:size]])
        gaussian, distance = moved, np.sqrt(np.mean(change**2))
        if distance < _TOLERANCE and abs(change).max() < 3 * _TOLERANCE and rate <= _LAST_RATE:
            return Fitted(gaussian, steps, True)
        # A mean that went nearly as far as Adam can take it gets a longer stride.
        haste *= 4 * abs(travel) / (rate * length)
        if is_full or pace.ndim == 1:
            haste, pace = haste * Frame(None, pace).spread / moved.spread, moved.root
        haste = np.maximum(haste, 1.0)
        if change @ previous < 0 or distance < 3 * _TOLERANCE:
            rate, length = max(rate / 2, _LAST_RATE / 8), min(2 * length, 16 * _FIRST_STEPS)
        previous = change
    return Fitted(gaussian, steps, False)


def _cholesky(packed: np.ndarray, size: int) -> np.ndarray:
    """The factor that blackjax packs as the logs of its diagonal, then the rows below that."""
    factor = np.diag(np.exp(packed[:size]))
    factor[np.tril_indices(size, -1)] = packed[size:]
    return factor


def _compile_piece(density: Density, like: Frame, pace: np.ndarray) -> tuple[Any, Any]:
    """`(key, state, frame, stride, rate) -> (state, mean iterate)`, and the state of a standard normal."""
    import optax
    from blackjax.vi import fullrank_vi, meanfield_vi

    size, is_full, adam = density.size, like.root.ndim == 2, optax.scale_by_adam(b2=0.99)
    family: Any = fullrank_vi if is_full else meanfield_vi
    # The noise of a whole row of the factor adds up in one variance.
    shares = np.concatenate([np.ones(size), np.full(size * (size - 1) // 2 * is_full, size**-0.5)])

    def piece(key: Array, state: Any, frame: Frame, stride: Array, rate: Array, given: Given) -> tuple[Any, Any]:
        along, log_density = Frame(None, stride), density.in_frame(frame, given)

        def update(gradients: Any, moments: Any, params: Any = None) -> tuple[Any, Any]:
            (mean, scales), moments = adam.update((along.pull(gradients[0]), gradients[1]), moments)
            return (-rate * along.stretch(mean), -rate * shares.astype(density.dtype) * scales), moments

        def step(carry: tuple[Any, Any], key: Array) -> tuple[Any, None]:
            state = family.step(key, carry[0], log_density, optax.GradientTransformation(adam.init, update), _DRAWS)[0]
            return (state, jax.tree.map(lambda total, part: total + part / _PIECE, carry[1], state[:2])), None

        keys = jax.random.split(wrap_key(key), _PIECE)
        return jax.lax.scan(step, (state, jax.tree.map(jnp.zeros_like, state[:2])), keys)[0]

    shapes = jax.eval_shape(lambda: family.init(jnp.zeros(size), adam))
    state = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
    return density.compile("vi", piece, np.zeros(2, np.uint32), state, like, pace, np.zeros(())), state
