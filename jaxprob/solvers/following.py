"""From one optimum of an L1 problem to that of a slightly different one, in a few plain Newton steps.

Near the answer no trust region is needed, and one Cholesky factor does for a step or two. On any sign of trouble this
gives up, and the careful search takes over.
"""

import numpy as np

from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import L1, Log, Loss, Outcome
from jaxprob.solvers.sparse import face, off_zero

_MOST_STEPS = 30
_SLOW = 0.2  # the share of the distance that a step may leave, before an estimated Hessian is replaced
_NEAR = 30.0  # times the tolerance, that the squared distance must be within for an exact factor to serve again


def follow(loss: Loss, box: Box, l1: L1, start: np.ndarray, tol: float, log: Log) -> Outcome | None:
    """The optimum, certified by the optimality conditions of every coordinate; or None."""
    x, behind, lowest, distance, is_slow, was_exact = off_zero(l1, start), None, np.inf, np.inf, False, False
    is_smooth, is_free = ~l1.mask & ~box.held, ~box.bounded | box.held
    factor, is_factored = None, np.zeros(len(x), bool)
    for _ in range(min(_MOST_STEPS, log.remaining)):
        value, gradient = l1.subsets.gradient(x)
        if not value <= lowest + 8 * loss.eps * abs(value) or not np.isfinite(gradient[~box.held].sum()):
            if behind is None:
                return None
            x, is_slow = off_zero(l1, (x + behind) / 2), True
            continue
        _, x, gradient, pull = face(box, l1, x, gradient)
        is_active = (l1.mask & (abs(x) > l1.tiny)) | is_smooth
        entering = np.flatnonzero(pull > 1)
        room = max(10, int(is_active.sum()) // 8)
        is_active[entering[np.argsort(-pull[entering])[:room]]] = True
        # The last factor serves for the same coordinates, unless an exact one would save a step.
        is_cheap = l1.subsets.cost(int(is_active.sum())) <= 3
        if factor is None or is_slow or (is_active > is_factored).any() or (is_cheap and distance**2 > _NEAR * tol):
            is_factored, index = is_active, np.flatnonzero(is_active)
            was_exact = (is_slow and not was_exact) or is_cheap
            if (factor := _factor((l1.subsets.exact if was_exact else l1.subsets.estimate)(x, index))) is None:
                return None
        found = _step(factor, gradient[index], x[index], l1.mask[index], l1.tiny)
        if found is None:
            return None
        behind, lowest, x = x, value, x.copy()
        x[index] += found[0]
        if not (box.inside(x) | is_free).all():
            return None
        x, is_slow, distance = off_zero(l1, x), found[1] > _SLOW * distance and entering.size <= 1, found[1]
        log.record(x, value)
        if distance <= tol and entering.size <= room:
            return Outcome(x, value - distance**2 / 2, "converged", distance, zero=l1.mask & (abs(x) <= l1.tiny))
    return None


def _factor(hessian: np.ndarray) -> np.ndarray | None:
    """Cholesky's, in the lower triangle; None unless the Hessian is clearly definite."""
    from scipy.linalg.lapack import dpotrf

    if not hessian.size:
        return hessian
    diagonal = np.diagonal(hessian).copy()
    factor, failed = dpotrf(hessian.T, lower=1, clean=0, overwrite_a=1)
    return None if failed or (np.diagonal(factor) ** 2 < 1e-10 * diagonal).any() else np.asarray(factor)


def _step(
    factor: np.ndarray, gradient: np.ndarray, x: np.ndarray, is_signed: np.ndarray, tiny: float
) -> tuple[np.ndarray, float] | None:
    """The minimum of the quadratic model with no signed coordinate crossing zero, and its distance in standard errors.

    Coordinates that would cross are stopped at zero through their few columns of the inverse, with no new factor.
    """
    from scipy.linalg.lapack import dpotrs

    if not len(x):
        return x, 0.0
    newton = step = -dpotrs(factor, gradient, lower=1)[0]
    stopped, columns, released = np.zeros(0, int), np.zeros((len(x), 0)), 0
    for _ in range(50):
        crossing = np.flatnonzero(is_signed & ((x + step) * np.sign(x) < -tiny))
        if crossing.size:
            units = np.zeros((len(x), len(crossing)), order="F")
            units[crossing, np.arange(len(crossing))] = 1
            stopped, columns = np.append(stopped, crossing), np.hstack([columns, dpotrs(factor, units, lower=1)[0]])
        elif not stopped.size:
            break
        forces = np.linalg.solve(columns[stopped], -x[stopped] - newton[stopped])
        is_held_back = forces * np.sign(x[stopped]) < 0  # it would rather stay on its own side
        if not crossing.size:
            if not is_held_back.any():
                break
            # Release all at first, then one at a time, which cannot cycle as readily.
            is_held_back &= released < 3 or np.arange(len(stopped)) == np.argmax(is_held_back)
            stopped, columns, released = stopped[~is_held_back], columns[:, ~is_held_back], released + 1
            forces = np.linalg.solve(columns[stopped], -x[stopped] - newton[stopped])
        step = newton + columns @ forces
        step[stopped] = -x[stopped]
    else:
        return None
    return step, float(np.sqrt(max(-gradient @ step, 0)))
