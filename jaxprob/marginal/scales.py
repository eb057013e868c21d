"""Starting each scale where it matters.

A variance many orders of magnitude from the data's leaves the marginal likelihood level, or lost in rounding. In
between, the log of the latent Hessian's diagonal bends, as the prior's share of it passes the likelihood's.
"""

import functools

import numpy as np

from jaxprob.marginal.modes import Hessians
from jaxprob.solvers.box import Box

_RUNG, _RUNGS = 30.0, 28
_CLEAR_BEND = 0.05


def balance(hessians: Hessians, box: Box, x: np.ndarray, z: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """`x` with each of the `scales`, in order, moved to its bend if it is not near one."""
    for j in scales:
        x = _balance_one(hessians, box, x, z, j)
    return x


def _balance_one(hessians: Hessians, box: Box, x: np.ndarray, z: np.ndarray, j: int) -> np.ndarray:
    def point(rung: int) -> np.ndarray:
        return np.where(np.arange(len(x)) == j, box.floor + (x - box.floor) * _RUNG**rung, x) if rung else x

    @functools.lru_cache(8)
    def logs(rung: int) -> np.ndarray:
        return np.asarray(np.log(abs(hessians.pattern.diagonal(hessians.read(point(rung), z)[2]))))

    def bend(rung: int) -> float:
        return float(np.nan_to_num(abs(logs(rung - 1) - 2 * logs(rung) + logs(rung + 1)), posinf=0).max())

    rung = next((rung for rung in sorted(range(-_RUNGS, _RUNGS + 1), key=abs) if bend(rung) > _CLEAR_BEND), 0)
    while rung and abs(rung) < _RUNGS and bend(rung + int(np.sign(rung))) > bend(rung):
        rung += int(np.sign(rung))
    return point(rung)
