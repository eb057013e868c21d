"""Gathering the members of a batch into one result."""

from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.objective.problem import Problem
from jaxprob.parameters.layout import Layout
from jaxprob.results.batch import BatchFit
from jaxprob.results.elements import AT_BOUND, Elements, to_elements
from jaxprob.results.fit import Fit
from jaxprob.results.messages import describe
from jaxprob.solvers.box import Box
from jaxprob.solvers.compiled import Ending
from jaxprob.solvers.protocols import Outcome

MAX_RESULT_BYTES = 8 * 2**30
_HISTORY_ELEMENTS = 2**25  # so that one slow member cannot make a million histories long
_CHUNK_ELEMENTS = 2**22


class Ledger:
    """Threads may add different members at the same time."""

    def __init__(self, problem: Problem, layout: Layout, box: Box, request: Request, count: int) -> None:
        self.problem, self.layout, self.box, self.request = problem, layout, box, request
        size, elements = layout.size, problem.structure.size
        columns = size if request.cov is not None else 0
        if (needed := 8 * count * (elements * (columns + 1) + size * columns)) > MAX_RESULT_BYTES:
            raise InputError(
                f"The results of {count:,} fits with {size:,} parameters need {needed / 2**30:.0f} GiB, and the limit "
                f"is {MAX_RESULT_BYTES // 2**30}. Pass cov=None, or fit the batch in parts."
            )
        self.is_settled, self.steps = np.zeros(count, bool), np.zeros(count, int)
        self.x, self.on_bound = np.zeros((count, size)), np.zeros((count, size), bool)
        self.root = np.zeros((count, size, columns))
        self.value, self.log_likelihood, self.n_obs, self.mass = np.zeros((4, count))
        self.histories: list[tuple[np.ndarray, np.ndarray]] = []
        self.alone: dict[int, Fit] = {}

    def add_group(self, members: np.ndarray, ending: Ending, robust: np.ndarray | None, n_obs: Any, mass: Any) -> None:
        """Members that are not sound are entered again later."""
        self.is_settled[members], self.steps[members], self.x[members] = ending.is_sound, ending.steps, ending.x
        self.on_bound[members], self.n_obs[members], self.mass[members] = ending.on_bound, n_obs, mass
        self.value[members], self.log_likelihood[members] = ending.value, ending.log_likelihood
        self.root[members] = (ending.root if robust is None else robust)[..., : self.root.shape[-1]]
        sound = ending.is_sound
        self.histories.append((members[sound], ending.history[sound, : ending.steps[sound].max(initial=0)]))

    def add_fit(self, member: int, fit: Fit) -> None:
        self.alone[member] = fit

    def close(self, groups: np.ndarray | None) -> BatchFit:
        problem, layout, count = self.problem, self.layout, len(self.steps)
        elements = self._elements()
        status, n_params = np.full(count, "converged", "<U10"), np.full(count, layout.dimension)
        log_posterior = np.maximum(self.mass, 1) * layout.gauge(np, self.x) - self.value
        message = self._messages(elements)
        for i, fit in self.alone.items():
            status[i], message[i], n_params[i], self.steps[i] = fit.status, fit.message, fit.n_params, fit.steps
            log_posterior[i], self.log_likelihood[i], self.n_obs[i] = fit.log_posterior, fit.log_likelihood, fit.n_obs
            elements.values[i], elements.flags[i] = fit.elements.values, fit.elements.flags
            if elements.root is not None:
                elements.root[i] = np.nan if fit.elements.root is None else 0
                if fit.elements.root is not None:
                    elements.root[i, :, : fit.elements.root.shape[1]] = fit.elements.root
            self.histories.append((np.array([i]), fit.history[None]))
        fits = [self.alone[i] for i in range(count)] if len(self.alone) == count else []
        marginals = [fit.log_marginal_likelihood for fit in fits]
        is_whole = np.allclose(self.n_obs, self.n_obs.round(), rtol=1e-12, atol=0)
        return BatchFit(
            model=self.request.model,
            structure=problem.structure,
            elements=elements,
            estimator=self.request.estimator,
            solver=fits[0].solver if fits else "Newton",
            cov=self.request.covariance,
            status=status,
            message=message,
            log_likelihood=self.log_likelihood,
            log_posterior=log_posterior,
            n_obs=self.n_obs.round().astype(int) if is_whole else self.n_obs,
            n_params=n_params,
            steps=self.steps,
            history=self._history(),
            iterates=jax.tree.map(_stack_ragged, *(fit.iterates for fit in fits))
            if fits and fits[0].iterates
            else None,
            starts=[fit.starts for fit in fits] if self.request.starts > 1 else None,
            dropped=problem.dropped,
            classes=problem.classes,
            coding=problem.coding,
            log_marginal_likelihood=np.array(marginals) if fits and None not in marginals else None,
            integrated=fits[0].integrated if fits else (),
            columns=problem.table.frame_columns(problem.likelihood.entries),
            rows_key=problem.rows_key,
            groups=groups,
            alone=self.alone,
        )

    def _elements(self) -> Elements:
        layout, has_root = self.layout, self.request.cov is not None
        shape = len(self.x), layout.structure.size
        elements = Elements(
            np.empty(shape, self.problem.dtype),
            np.zeros(shape, np.int8),
            np.empty((*shape, layout.size)) if has_root else None,
            None,
        )
        step = max(1, _CHUNK_ELEMENTS // max(shape[1] * layout.size, 1))
        for rows in (slice(start, start + step) for start in range(0, len(self.x), step)):
            if not self.is_settled[rows].any():
                continue
            outcome = Outcome(
                self.x[rows], 0.0, "converged", 0.0, self.root[rows] if has_root else None, self.on_bound[rows]
            )
            part = to_elements(
                layout.at(layout.start[rows], layout.held[rows]), self.box, outcome, self.problem.dtype, has_root
            )
            for whole, piece in zip(elements, part, strict=True):
                if whole is not None:
                    whole[rows] = piece
        return elements

    def _messages(self, elements: Elements) -> np.ndarray:
        """Members with the same steps and flags share one string."""
        flagged = np.flatnonzero((elements.flags == AT_BOUND).any(axis=1))
        kinds = self.steps.copy()
        kinds[flagged] += (self.steps.max() + 1) * (
            1 + np.unique(elements.flags[flagged], axis=0, return_inverse=True)[1]
        )
        _, examples, positions = np.unique(kinds, return_index=True, return_inverse=True)
        outcome = Outcome(self.x[0], 0.0, "converged", 0.0)
        texts = [
            describe(
                outcome,
                Elements(elements.values[i], elements.flags[i], None, None),
                self.problem.structure,
                int(self.steps[i]),
                "",
            )
            for i in examples
        ]
        return np.array(texts, object)[positions]

    def _history(self) -> np.ndarray:
        width = min(self.steps.max(), max(_HISTORY_ELEMENTS // len(self.steps), 1))
        history = np.empty((len(self.steps), width))
        for members, values in self.histories:
            history[members, : values.shape[1]] = values[:, :width]
        history[np.arange(width) >= self.steps[:, None]] = np.nan
        return history


def _stack_ragged(*arrays: np.ndarray) -> np.ndarray:
    stacked = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), np.nan, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
