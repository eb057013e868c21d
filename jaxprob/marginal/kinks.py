"""Refusing a density whose curvature at the mode says nothing of its mass: one with a kink, or a mixture."""

from itertools import pairwise

import numpy as np

from jaxprob.errors import InputError
from jaxprob.marginal.joint import Joint
from jaxprob.tracing.degree import adds_exponentials
from jaxprob.tracing.kinks import find_kinks

LIKELIHOOD, PRIOR = 0, 1
_ADVICE = {
    LIKELIHOOD: "Use a smooth likelihood, or jp.sample.",
    PRIOR: "Choose its strength with jp.cross_validate, or use jp.sample.",
}


def refuse_kink(joint: Joint, part: int, x: np.ndarray, z: np.ndarray, direction: np.ndarray, grid: np.ndarray) -> None:
    """Look for a jump in the slope between the points `z + grid * direction`, if the trace shows that one may be."""
    if part >= len(joint.traces):
        return
    trace = joint.traces[part]
    varying = trace.graph.downstream(joint.slots(trace))
    has_root = any(node.name in ("sqrt", "pow") and node.inputs[0] in varying for node in trace.graph.nodes)
    if not has_root and not find_kinks(trace.graph, joint.slots(trace)):
        return

    def look(distance: float) -> np.ndarray:
        return np.array([distance, *joint.along(x, z + distance * direction, direction, part)])

    def unexplained(ends: tuple[np.ndarray, np.ndarray]) -> float:
        """The change in the slope that the curvature at both ends does not account for."""
        (width, change, _), (_, _, bend) = ends[1] - ends[0], (ends[0] + ends[1]) / 2
        return float(np.nan_to_num(abs(change - bend * width), posinf=0.0))

    points = [look(distance) for distance in grid]
    for ends in pairwise(points):
        first = unexplained(ends)
        for _ in range(30):  # a jump stays as the interval shrinks, and anything smooth fades
            if unexplained(ends) <= max(1e-6 * first, _rounding(*abs(ends[0]))):
                break
            middle = look(0.47 * ends[0][0] + 0.53 * ends[1][0])
            ends = max((ends[0], middle), (middle, ends[1]), key=unexplained)
        else:
            raise InputError(
                f"The {('log-likelihood', 'log-prior')[part]} has a kink in the integrated parameters, as abs has at "
                f"0, so empirical_bayes cannot integrate it. {_ADVICE[part]}"
            )


def refuse_mixture(joint: Joint, x: np.ndarray) -> None:
    """For Laplace's rule: a prior that adds up densities, unless its log is concave all the same."""
    prior, ones = joint.problem.prior, np.ones(len(joint.latents.start))
    if prior is None or not adds_exponentials(prior.graph, joint.slots(prior)):
        return
    reaches = 3.0 ** np.arange(-18, 19)
    slopes = np.array([joint.along(x, at * ones, ones, PRIOR)[0] for at in (*-reaches[::-1], *reaches)])
    if (np.diff(slopes) > 1e-3 * abs(slopes[1:])).any():
        raise InputError(
            "The log-prior is a mixture, and the integrated parameters are not independent scalars, so only Laplace's "
            "approximation is left, which sees one component. Use jp.sample; or, if the data leave no doubt of each "
            "effect's component, pass quadrature=1."
        )


def _rounding(distance: float, slope: float, curvature: float) -> float:
    """In a slope. A mixture's components cancel between them, and far out their weights come from huge logs."""
    return float(1e-9 * (slope + np.sqrt(curvature)) + 1e-15 * distance * slope**2)
