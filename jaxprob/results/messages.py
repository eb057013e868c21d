"""A fit's status in words: what happened, to which parameters, and what to try."""

import numpy as np

from jaxprob.errors import name_some
from jaxprob.parameters.structure import Structure
from jaxprob.results.elements import AT_BOUND, NOT_IDENTIFIED, UNBOUNDED, ZERO, Elements
from jaxprob.solvers.dispatch import MAX_DENSE
from jaxprob.solvers.protocols import Outcome


def describe(outcome: Outcome, elements: Elements, structure: Structure, steps: int, start_fault: str) -> str:
    def named(flag: int) -> str:
        return name_some(structure.label(i) for i in np.flatnonzero(elements.flags == flag).tolist())

    taken = f"{steps:,} step{'s' * (steps != 1)}"
    near = f", about {outcome.distance:.2g} standard errors from a maximum" if np.isfinite(outcome.distance) else ""
    match outcome.status, outcome.cause:
        case "converged", "kink":
            text = (
                f"Converged in {taken}, at a kink of the objective. Its Hessian says nothing of the uncertainty "
                f"there, so there are no standard errors: use jp.bootstrap."
            )
        case "converged", _:
            text = f"Converged in {taken}."
        case "non_finite", "diverged":
            text = (
                f"The iterates stopped being finite within {taken}, so the start is returned. Lower step_size, or "
                f"leave it as None."
            )
        case "non_finite", _:
            text = (
                f"The start is at fault: there, {start_fault}. Choose other starting values with init=, and declare "
                "bounds, as jp.positive() does for a scale."
            )
        case "unbounded", "collapsed":
            text = (
                f"There is no finite maximum: the model fits some rows exactly, and the likelihood grows without "
                f"limit as {named(UNBOUNDED)} shrinks their spread to zero. If the data are exact, the other "
                f"estimates stand. Otherwise add a prior or a lower bound, or try other starts."
            )
        case "unbounded", _:
            text = (
                f"There is no finite maximum from this start: the fit keeps improving as {named(UNBOUNDED)} run"
                f"{'s' * int((elements.flags == UNBOUNDED).sum() == 1)} to infinity or to a bound, as when a predictor "
                "separates the outcomes. Add a prior and use map_estimate (in a regression, jp.priors.Jeffreys() gives "
                "Firth's estimate), or simplify the model. In a nonlinear model, try init= or starts=. A Beta or "
                "Dirichlet prior with a parameter below 1 is itself infinite at a bound."
            )
        case _, "gradient":
            text = (
                f"Stopped after {taken}, where the model's gradient disagrees with differences of its values. A "
                "custom_vjp rule is wrong or unstable here, as odeint's is for a fast decay: use fixed steps in "
                "lax.scan."
            )
        case _, "saddle":
            text = f"Stopped after {taken} at a point that is flat but not a maximum. Try other starts, or starts=10."
        case "max_steps", _:
            text = f"Stopped at the limit of {taken}{near}. Raise the solver's max_steps, or start nearer with init=."
        case _:
            text = (
                f"No step improves the fit after {taken}, yet the slope is not zero. The likelihood may have a kink "
                "(abs, max, where), a jump, or a bound that is not declared; or try other starts."
            )
    if (elements.flags == AT_BOUND).any():
        text += f" On a bound, so with no standard error: {named(AT_BOUND)}."
    if (count := np.count_nonzero(elements.flags == ZERO)) or outcome.zero is not None:
        text += f" {count:,} element{'s are' if count != 1 else ' is'} exactly zero."
        text += " Standard errors are conditional on that selection, and so too small." * (elements.root is not None)
    if (elements.flags == NOT_IDENTIFIED).any():
        text += (
            f" Not identified: {named(NOT_IDENTIFIED)}. The fit barely changes along some combination of these; hold "
            f"one with fixed=, drop a redundant column, or add a prior."
        )
    if outcome.status == "converged" and len(outcome.x) > MAX_DENSE and outcome.zero is None:
        text += f" Standard errors need a dense Hessian, which is not formed beyond {MAX_DENSE:,} parameters."
    return text


def describe_starts(values: list[float], count: int) -> str:
    """`values` are the log posteriors of those of the `count` starts that converged."""
    ordered = np.sort(values)[::-1]
    maxima = ordered[np.diff(ordered, prepend=np.inf) < -1e-5] if values else ordered
    converged = f" {len(values)} of {count} starts converged"
    if len(maxima) < 2:
        return converged + (", all to this maximum." if len(values) > 1 else ".")
    best = np.count_nonzero(ordered > ordered[0] - 1e-5)
    return (
        f"{converged}, and the starts disagreed: they found {len(maxima)} different local maxima "
        f"({name_some((f'{value:.6g}' for value in maxima), 4)}). This is the best, found by {best}."
    )
