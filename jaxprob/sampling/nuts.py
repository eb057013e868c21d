"""Chains of blackjax's No-U-Turn sampler, one per core at a time.

The kernel has a unit mass matrix and runs in a frame that whitens the posterior, which is the same thing as a mass
matrix. One compiled loop serves the warmup and the draws, and returns often, for the progress bar and for Ctrl-C.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.objective import runtime
from jaxprob.objective.program import pack
from jaxprob.sampling.adaptation import diagonal_root, improve_root, plan_windows
from jaxprob.sampling.density import Density, Given
from jaxprob.sampling.frames import Frame
from jaxprob.sampling.streams import wrap_key

# Under ArviZ's names.
STATS = ("diverging", "tree_depth", "n_steps", "acceptance_rate", "energy", "step_size", "lp")
_MOST_ROWS, _MOST_ELEMENTS = 256, 2**18  # that one call returns
_CALL_SECONDS = 0.1
_MOST_LEARNED = 2**22  # elements of a chain's window that the mass matrix is learned from


class Settings(NamedTuple):
    draws: int
    warmup: int
    target_acceptance: float


class _Chain(NamedTuple):
    """What a chain carries from one call to the next."""

    key: Any
    y: Any
    log_density: Any
    gradient: Any
    averaging: Any  # the state of blackjax's dual averaging of the step size


def compile_kernel(density: Density, mass: str, max_tree_depth: int) -> Any:
    """`(chain, frame, limits, target) -> (chain, count, rows)`. A row has a point, its gradient and its `STATS`.

    It stops at the first of two `limits`, on transitions and on gradients. A `target` of 0 holds the step size.
    """
    size, rows = density.size, max(1, min(_MOST_ROWS, _MOST_ELEMENTS // density.size))

    def advance(chain: _Chain, frame: Frame, limits: Array, target: Array, given: Given) -> tuple[Any, ...]:
        from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
        from blackjax.mcmc import hmc, nuts

        transition, adapt = nuts.build_kernel(), dual_averaging_adaptation(target)[1]
        log_density = density.in_frame(frame, given)

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            chain, count, work, kept = carry
            following, key = jax.random.split(wrap_key(chain.key))
            state, step_size = hmc.HMCState(chain.y, chain.log_density, chain.gradient), jnp.exp(chain.averaging[0])
            state, info = transition(key, state, log_density, step_size, jnp.ones(size), max_tree_depth)
            adapted = adapt(DualAveragingAdaptationState(*chain.averaging), info.acceptance_rate)
            averaging = jnp.where(target > 0, jnp.stack(adapted), chain.averaging)
            depth, steps = info.num_trajectory_expansions, info.num_integration_steps
            stats = info.is_divergent, depth, steps, info.acceptance_rate, info.energy, step_size, state.logdensity
            kept = jax.lax.dynamic_update_index_in_dim(
                kept, pack(state.position, state.logdensity_grad, *stats), count, 0
            )
            chain = _Chain(
                jax.random.key_data(following), state.position, state.logdensity, state.logdensity_grad, averaging
            )
            return chain, count + 1, work + steps, kept

        def goes_on(carry: tuple[Any, ...]) -> Any:
            return (carry[1] < jnp.minimum(limits[0], rows)) & (carry[2] < limits[1])

        chain, count, _, kept = jax.lax.while_loop(
            goes_on, step, (chain, 0, 0, jnp.zeros((rows, 2 * size + len(STATS))))
        )
        return chain, count, kept

    zeros = np.zeros(size)
    chain = _Chain(np.zeros(2, np.uint32), zeros, np.zeros(()), zeros, _begin_averaging(1.0))
    frame = Frame(zeros, diagonal_root(zeros, mass))
    return density.compile(("nuts", max_tree_depth), advance, chain, frame, np.zeros(2, np.int32), np.zeros(()))


def _begin_averaging(step_size: float) -> np.ndarray:
    """The fields of blackjax's state, whose own `init` would compile. Its first update replaces the average."""
    return np.array([np.log(step_size), np.log(step_size), 1.0, 0.0, np.log(10 * step_size)])


class Chains:
    """Chains that share a mass matrix, learned from them all. Each has its own step size and random stream."""

    def __init__(
        self,
        density: Density,
        kernel: Any,
        starts: np.ndarray,
        random: np.random.Generator,
        report: Callable[[int], None],
    ) -> None:
        self.density, self.kernel, self.points, self.report = density, kernel, starts.copy(), report
        self.keys = random.integers(2**32, size=(len(starts), 2), dtype=np.uint32)
        self.step_sizes = np.full(len(starts), density.size**-0.25)  # about right for a standard normal
        self._done = np.zeros(len(starts), int)
        self._gradients_per_call = 16

    def run(self, root: Any, settings: Settings, is_gaussian: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The points drawn after the warmup, as (chains, draws, size), and their `STATS`."""
        size, windows = self.density.size, plan_windows(settings.warmup, is_gaussian)
        for window in windows[:-1]:
            # The start of a window may still be on its way in from the tails.
            rows = self._advance(root, window, settings.target_acceptance)[:, window // 4 :]
            rows = rows[:, :: 1 + rows[0].size // _MOST_LEARNED]
            root = improve_root(root, rows[..., :size], rows[..., size : 2 * size])
        if windows[-1]:
            self._advance(root, windows[-1], settings.target_acceptance)
        frame = Frame(self.points[:, None].copy(), root)
        rows = self._advance(root, settings.draws, 0.0)
        stats = {name: rows[..., 2 * size + i].copy() for i, name in enumerate(STATS)}
        kinds = {"diverging": bool, "tree_depth": int, "n_steps": int}
        return frame.locate(rows[..., :size]), stats | {name: stats[name].astype(kind) for name, kind in kinds.items()}

    def _advance(self, root: Any, count: int, target: float) -> np.ndarray:
        """The rows of `count` transitions of every chain, each in a frame that is centred where it began."""
        density, stop = self.density, threading.Event()
        rows = np.empty((len(self.points), count, 2 * density.size + len(STATS)))

        def advance_one(i: int) -> int:
            frame, filled = Frame(self.points[i].copy(), root), 0
            loss, gradient = density.gradient(frame.centre)
            averaging = _begin_averaging(self.step_sizes[i])
            chain = _Chain(self.keys[i], np.zeros(density.size), np.array(-loss), -frame.pull(gradient), averaging)
            while filled < count and not stop.is_set():
                began, limits = time.perf_counter(), np.array([count - filled, self._gradients_per_call], np.int32)
                chain, made, new = jax.tree.map(np.asarray, self.kernel(chain, frame, limits, np.array(target, float)))
                rows[i, filled : filled + made] = new[:made]
                filled += made
                self._done[i] += made
                # Where the calls end has no effect on the draws.
                work = new[:made, 2 * density.size + STATS.index("n_steps")].sum()
                self._gradients_per_call = 1 + int(_CALL_SECONDS * work / max(time.perf_counter() - began, 1e-5))
            self.keys[i], self.points[i] = chain.key, frame.locate(chain.y)
            self.step_sizes[i] = np.exp(chain.averaging[1])
            return 0

        def report(_: int) -> None:
            self.report(int(self._done.sum()))

        try:
            runtime.for_each(advance_one, range(len(rows)), density.dtype, report, density.is_serial)
        finally:
            stop.set()
        return rows
