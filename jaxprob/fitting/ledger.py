"""Gathering the members of a batch into one result."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError
from jaxprob.fitting.request import Request
from jaxprob.objective import runtime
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
_CHUNK_ELEMENTS = 2**19


class Ledger:
    """Threads may add different members at the same time."""

    def __init__(self, problem: Problem, layout: Layout, box: Box, request: Request, count: int) -> None:
        self.problem, self.layout, self.box, self.request = problem, layout, box, request
        size, elements = layout.size, problem.structure.size
        columns = size if request.cov is not None else 0
        if (needed := 8 * count * (elements + size + max(size, elements) * columns)) > MAX_RESULT_BYTES:
            raise InputError(
                f"The results of {count:,} fits with {size:,} parameters need {needed / 2**30:.0f} GiB, and the limit "
                f"is {MAX_RESULT_BYTES // 2**30}. Pass cov=None, or fit the batch in parts."
            )
        self.is_settled, self.steps = np.zeros(count, bool), np.zeros(count, int)
        self.x, self.on_bound = np.zeros((count, size)), np.zeros((count, size), bool)
        self.root = np.zeros((count, max(size, elements), columns))
        self.value, self.log_likelihood, self.n_obs, self.mass = np.zeros((4, count))
        self.histories: list[tuple[Any, np.ndarray]] = []
        self.alone: dict[int, Fit] = {}

    def add_group(self, members: np.ndarray, ending: Ending, robust: np.ndarray | None, n_obs: Any, mass: Any) -> None:
        """Members that are not sound are entered again later."""
        at, sound = _as_index(members), ending.is_sound
        self.is_settled[at], self.steps[at], self.x[at] = sound, ending.steps, ending.x
        self.on_bound[at], self.n_obs[at], self.mass[at] = ending.on_bound, n_obs, mass
        self.value[at], self.log_likelihood[at] = ending.value, ending.log_likelihood
        self.root[at, : self.layout.size] = (ending.root if robust is None else robust)[..., : self.root.shape[-1]]
        history = np.where(np.arange(ending.history.shape[1]) < ending.steps[:, None], ending.history, np.nan)
        self.histories.append((at, history) if sound.all() else (members[sound], history[sound]))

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
        whole = self.n_obs.round()
        is_whole = np.array_equal(self.n_obs, whole) or np.allclose(self.n_obs, whole, rtol=1e-12, atol=0)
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
            n_obs=whole.astype(int) if is_whole else self.n_obs,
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
        """The roots are carried to the elements in place."""
        layout, has_root, dtype = self.layout, self.request.cov is not None, self.problem.dtype
        shape = len(self.x), layout.structure.size
        root = self.root[:, : shape[1]] if has_root else None
        elements = Elements(np.empty(shape, dtype), np.zeros(shape, np.int8), root, None)
        step = max(1, _CHUNK_ELEMENTS // max(shape[1] * layout.size, 1))

        def convert(starts: Sequence[int]) -> None:
            for rows in (slice(start, start + step) for start in starts):
                if not self.is_settled[rows].any():
                    continue
                own_root = self.root[rows, : layout.size] if has_root else None
                outcome = Outcome(self.x[rows], 0.0, "converged", 0.0, own_root, self.on_bound[rows])
                part = to_elements(layout.at(layout.start[rows], layout.held[rows]), self.box, outcome, dtype, has_root)
                for whole, piece in zip(elements, part, strict=True):
                    if whole is not None:
                        whole[rows] = piece

        runtime.in_parallel(convert, range(0, len(self.x), step), dtype)
        return elements

    def _messages(self, elements: Elements) -> np.ndarray:
        """Members with the same steps and flags share one string."""
        flagged = np.unique(np.flatnonzero(elements.flags == AT_BOUND) // max(elements.flags.shape[1], 1))
        kinds = self.steps.copy()
        if flagged.size:
            patterns = np.unique(elements.flags[flagged] == AT_BOUND, axis=0, return_inverse=True)[1]
            kinds[flagged] += (self.steps.max() + 1) * (1 + patterns)
        examples = np.full(kinds.max() + 1, -1)
        examples[kinds[self.is_settled]] = np.flatnonzero(self.is_settled)
        outcome, texts = Outcome(self.x[0], 0.0, "converged", 0.0), np.empty(len(examples), object)
        for i in examples[examples >= 0]:
            member = Elements(elements.values[i], elements.flags[i], None, None)
            texts[kinds[i]] = describe(outcome, member, self.problem.structure, int(self.steps[i]), "")
        return np.asarray(texts[kinds])

    def _history(self) -> np.ndarray:
        width = min(self.steps.max(), max(_HISTORY_ELEMENTS // len(self.steps), 1))
        history = np.empty((len(self.steps), width))

        def fill(parts: Sequence[tuple[Any, np.ndarray]]) -> None:
            for at, values in parts:
                history[at, : values.shape[1]], history[at, values.shape[1] :] = values[:, :width], np.nan

        runtime.in_parallel(fill, self.histories, self.problem.dtype, is_serial=history.size < _CHUNK_ELEMENTS)
        return history


def _as_index(members: np.ndarray) -> Any:
    """A slice if these ascending numbers are consecutive, since that copies several times faster."""
    return slice(members[0], members[-1] + 1) if members[-1] - members[0] == len(members) - 1 else members


def _stack_ragged(*arrays: np.ndarray) -> np.ndarray:
    stacked = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), np.nan, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
