"""The integrated parameters in the result: their modes and errors, given the maximised ones."""

import numpy as np

from jaxprob.marginal.integration import Integration
from jaxprob.marginal.modes import EDGE, Hessians, find_mode
from jaxprob.results.elements import AT_BOUND, NONE, Elements

MOST_JOINT = 1000  # integrated elements whose whole conditional covariance is kept


def add_conditional(
    elements: Elements, integration: Integration, x: np.ndarray, root: np.ndarray | None
) -> tuple[Elements, np.ndarray]:
    """`root` is that of the covariance of `x`. Also returns the modes as coordinates."""
    latents, loss, mode = integration.latents, integration.loss, integration.mode(x)
    at, box = latents.elements, latents.box
    elements.flags[at] = NONE
    if mode is None:
        return elements._replace(root=None), latents.start
    drift = None if root is None or elements.root is None else loss.drift(x) @ np.nan_to_num(root)
    origin, pattern = mode.z, loss.hessians.pattern
    if box.bounded.any():
        mode = find_mode(Hessians(integration.joint.on_users_scale(), pattern), x, origin, 1e-9, may_leave=True) or mode
    z, is_gone = mode.z + mode.step * mode.is_found, box.bounded & (abs(mode.z - origin) >= EDGE)
    joint = integration.joint
    values, slope = box.from_free(np, joint.unwhiten(z)) if box.bounded.any() else (joint.unwhiten(z), np.ones(len(z)))
    elements.values[at] = np.where(is_gone, np.where(z < origin, box.floor, box.ceiling), values)
    elements.flags[at[is_gone]] = AT_BOUND
    if drift is None or not mode.is_found:
        return elements._replace(root=None), z

    def embed(rows: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(elements.values), rows.shape[1]))
        whole[at] = slope[:, None] * joint.unwhiten(rows)
        return whole

    errors = np.sqrt(pattern.diagonal(mode.factor.inverse))[:, None]
    inner = None
    if len(z) <= MOST_JOINT:
        correlation = mode.factor.solve(np.eye(len(z))) / (errors * errors.T)
        inner = embed(errors * np.linalg.cholesky(correlation + 1e-12 * np.eye(len(z))))
    variance = np.zeros(len(elements.values))
    variance[at] = (slope * errors[:, 0]) ** 2
    if joint.basis is not None:
        index, columns = joint.basis
        units = 1.0 * (np.arange(len(z))[:, None] == index)
        variance[at[index]] = np.diagonal(columns @ mode.factor.solve(units)[index] @ columns.T)
    return elements._replace(variance=variance, inner=inner, drift=embed(drift)), z
