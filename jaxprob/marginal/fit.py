"""One empirical Bayes fit: from a problem in which nothing is integrated yet, to a Fit."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxprob.errors import name_some
from jaxprob.fitting.request import Request
from jaxprob.fitting.single import best_of, fit_problem, open_box, to_result
from jaxprob.marginal.conditional import MOST_JOINT, add_conditional
from jaxprob.marginal.integration import Integration, hold_leaves
from jaxprob.marginal.latents import Latents
from jaxprob.model import Model
from jaxprob.objective.blame import explain_start
from jaxprob.objective.evaluation import evaluate
from jaxprob.objective.problem import FLAT, Problem
from jaxprob.results.elements import NONE, to_elements
from jaxprob.results.fit import Fit
from jaxprob.solvers.dispatch import Result
from jaxprob.solvers.protocols import Log, Outcome
from jaxprob.solvers.starts import find_finite, scatter

_MAX_STEPS = 500


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to integrate, and how."""

    names: tuple[str, ...]
    points: int | None

    def leaves(self, problem: Problem) -> list[int]:
        return [i for i, leaf in enumerate(problem.structure.leaves) if leaf.name in self.names]

    def integration(self, problem: Problem, fixed: Any) -> Integration:
        leaves = self.leaves(problem)
        return Integration(hold_leaves(problem, leaves, fixed), Latents(problem.layout, leaves), self.points)

    def closed(self, problem: Problem, fixed: Any) -> Problem | None:
        """The problem whose likelihood is the model's marginal in closed form, if that is the integral asked for."""
        model, leaves = problem.model, self.leaves(problem)
        places = [problem.layout.places[i] for i in leaves]
        if model.marginal is None or self.names != (model.latent,) or self.points is not None:
            return None
        if any(place.held is None or place.held.any() for place in places) or (
            problem.weights is not None and not model.independent_rows
        ):
            return None
        closed = Model(model.marginal, problem.declared, independent_rows=model.independent_rows)
        other = Problem(closed, _entries(problem), use_prior=False, weights=problem.weights)
        return other.with_layout(hold_leaves(problem, leaves, fixed).layout)


def fit_marginal(
    problem: Problem, request: Request, plan: Plan, report: Callable[[int, float], None] = lambda *_: None
) -> Fit:
    closed = plan.closed(problem, request.fixed)
    if closed is None:
        fit = _fit_numerically(plan.integration(problem, request.fixed), request, report)
    else:
        fit = _fit_in_closed_form(problem, closed, request, plan, report)
    flat = [i for i in plan.leaves(problem) if not problem.prior_reads(i)]
    places = [problem.layout.places[i] for i in flat]
    facts = {
        "estimator": "EB",
        "integrated": plan.names,
        "n_params": fit.n_params + sum(int((~place.held).sum()) for place in places if place.held is not None),
        "rows_key": problem.rows_key | ({FLAT: _design_key(problem, flat)} if flat else {}),
        "dropped": problem.dropped,
        "classes": problem.classes,
        "coding": problem.coding,
        "columns": problem.table.frame_columns(problem.likelihood.entries),
    }
    starts = fit.starts and [dataclasses.replace(one, **facts) for one in fit.starts]
    return dataclasses.replace(fit, **facts, starts=starts)


def _fit_numerically(integration: Integration, request: Request, report: Callable[[int, float], None]) -> Fit:
    problem, box, start, solver = integration.problem, integration.box, integration.start, request.solver
    steps = _MAX_STEPS if solver is None or solver.max_steps is None else solver.max_steps
    integration.refuse_kinked_prior(start)
    if not integration.is_finite_at(start):
        fault = explain_start(problem, start)
        if (nearby := find_finite(integration.is_finite_at, box, start, problem.layout.unchosen)) is None:
            result = Result(Outcome(start, np.nan, "non_finite", np.nan), Log(0), "Newton")
            elements = to_elements(problem.layout, box, result.outcome, problem.dtype, False)
            elements.flags[integration.latents.elements] = NONE
            fit = to_result(problem, request, result, elements, (np.nan, np.nan), fault)
            return dataclasses.replace(fit, log_marginal_likelihood=np.nan)
        integration.refuse_kinked_prior(start := nearby)

    def run(start: np.ndarray) -> Fit:
        log = Log(steps, report=report)
        outcome, fenced = integration.search(start, solver.tol if solver else None, log)
        elements = to_elements(problem.layout, fenced, outcome, problem.dtype, request.cov is not None)
        value = float(max(problem.n_obs, 1) * problem.layout.gauge(np, outcome.x) - outcome.value)
        fault = "the integrated parameters have no proper mode, or the marginal likelihood is not finite"
        fit = to_result(problem, request, Result(outcome, log, "Newton"), elements, (np.nan, value), fault)
        return _complete(fit, integration, integration.method)

    first = run(start)
    assert first.point is not None
    others = scatter(integration.is_finite_at, box, start, first.point.x, request.seed)
    return best_of([first, *(run(next(others)) for _ in range(request.starts - 1))])


def _fit_in_closed_form(
    problem: Problem, closed: Problem, request: Request, plan: Plan, report: Callable[[int, float], None]
) -> Fit:
    fit, (leaf,) = fit_problem(closed, request, report), (problem.structure.leaves[i] for i in plan.leaves(problem))
    assert fit.point is not None
    conditional = getattr(problem.model.marginal, "conditional", None)
    if conditional is None or (leaf.spec.domain.elementwise and leaf.spec.init.size <= MOST_JOINT):
        integration = plan.integration(problem, request.fixed)
        integration.survey(fit.point.x)
        return _complete(fit, integration, "exactly, in closed form")
    layout, elements = closed.layout, fit.elements
    leaves = layout.to_leaves(np, open_box(closed)[0].clip(np, fit.point.x), layout.held)
    mode, variance = evaluate(conditional, "conditional", problem.structure, leaves, _entries(problem))
    elements.values[leaf.elements], elements.flags[leaf.elements] = mode.ravel(), NONE
    variances = np.zeros(len(elements.values))
    variances[leaf.elements] = variance.ravel()
    leaves[plan.leaves(problem)[0]] = mode
    rows = evaluate(problem.model.log_likelihood, "log_likelihood", problem.structure, leaves, _entries(problem))
    fit = dataclasses.replace(fit, elements=elements._replace(variance=variances), log_likelihood=float(rows.sum()))
    return _as_marginal(fit, plan.names, "exactly, in closed form")


def _complete(fit: Fit, integration: Integration, method: str) -> Fit:
    assert fit.point is not None
    elements, z = add_conditional(fit.elements, integration, fit.point.x, fit.point.root)
    fit = dataclasses.replace(fit, elements=elements, log_likelihood=float(integration.joint.parts(fit.point.x, z)[0]))
    return _as_marginal(fit, dict.fromkeys(place.leaf.name for place in integration.latents.places), method)


def _as_marginal(fit: Fit, names: Any, method: str) -> Fit:
    message = f"{fit.message} Integrated out {name_some(names)} {method}."
    return dataclasses.replace(fit, log_marginal_likelihood=fit.log_posterior, message=message)


def _entries(problem: Problem) -> dict[str, Any]:
    return {name: problem.table[name] for name in problem.likelihood.entries}


def _design_key(problem: Problem, leaves: list[int]) -> bytes:
    """A digest of the sizes of these leaves and of the entries that they multiply, on which REML's value depends."""
    traced, graph = problem.likelihood, problem.likelihood.graph
    own = [traced.leaves[i] for i in leaves]
    pure = graph.downstream(own) - graph.downstream({*traced.leaves, *traced.entries.values()} - set(own))
    products = [node for node in graph.nodes if node.name in ("mul", "dot_general", "gather")]
    names = traced.sources([slot for node in products if not pure.isdisjoint(node.inputs) for slot in node.inputs])
    step = max(1, problem.length // 512)
    samples = [np.asarray(problem.table[name][::step], float) for name in names if problem.table[name].ndim]
    columns = sorted(column.tobytes() for values in samples for column in values.reshape(len(values), -1).T)
    return hashlib.blake2b(b"".join([str(sum(graph.avals[slot].size for slot in own)).encode(), *columns])).digest()
