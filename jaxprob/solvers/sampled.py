"""A start and a preconditioner from a sample of the rows. The sample never decides the answer."""

import numpy as np

from jaxprob.solvers import newton
from jaxprob.solvers.backend import HOST
from jaxprob.solvers.box import Box
from jaxprob.solvers.descent import descend, settings_for
from jaxprob.solvers.geometry import agrees, is_well_conditioned
from jaxprob.solvers.limits import find_diverging
from jaxprob.solvers.protocols import Log, Loss
from jaxprob.solvers.state import Exit, State, has_witness

_SAMPLE_TOL = 1.0  # a sample's own optimum is several standard errors off
_SAMPLE_STEPS = 100
_AGREEMENT = 4.0  # the factor within which a fair sample's Hessian matches the whole's


def descend_from_sample(
    loss: Loss, sample: Loss, box: Box, start: np.ndarray, tol: float, log: Log, covariance: bool
) -> State | None:
    """None if the sample is no guide. A `condition` of NaN marks an optimum checked without an exact Hessian."""
    rough = settings_for(sample, box, max(tol, _SAMPLE_TOL), start=start)
    guess = descend(sample, box, rough, start, Log(_SAMPLE_STEPS))
    is_exact_fit = guess.rounding > 1e-3
    if guess.exit == Exit.NON_FINITE or is_exact_fit or find_diverging(HOST, box, guess).any():
        return None
    settings = settings_for(loss, box, tol)
    state = descend(
        loss, box, settings, guess.x, log, estimate=guess.hessian, end_exact=covariance, searching=guess.searching
    )
    if state.exit == Exit.NON_FINITE:
        return None
    state = state._replace(peak=np.maximum(state.peak, guess.peak))
    if not np.isnan(state.condition) or _vouches(sample, box, state):
        return state
    return newton.revise(HOST, box, settings, state, loss.hessian(state.x)[2])


def _vouches(sample: Loss, box: Box, state: State) -> bool:
    """Whether the sample's Hessian at the optimum matches both the updated one and the one it began with."""
    free = ~box.held
    if (box.bounded & free & ~box.inside(state.x)).any() or not has_witness(state):
        return False
    fresh, *others = (
        hessian[np.ix_(free, free)] for hessian in (sample.hessian(state.x)[2], state.hessian, state.witness)
    )
    own = np.sqrt(abs(np.diagonal(fresh)))
    whitener = HOST.whiten(fresh / np.outer(own, own))
    basis = whitener.T / own[:, None]
    is_sound = is_well_conditioned((whitener**2).sum(), sample.eps)
    return is_sound and all(agrees(basis.T @ hessian @ basis, _AGREEMENT) for hessian in others)
