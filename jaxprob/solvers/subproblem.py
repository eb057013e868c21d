"""The trust-region subproblem: the best step for a quadratic model, within a radius."""

from typing import NamedTuple

from jaxprob.solvers.backend import Array, Backend

RESOLUTION = 50  # an eigenvalue below this many roundings of the largest is noise


class Quadratic(NamedTuple):
    gradient: Array
    hessian: Array
    own: Array  # the root of the Hessian's diagonal, kept positive
    scale: Array
    radius: Array
    reach: Array


class Step(NamedTuple):
    step: Array
    decrement: Array  # the length of the full Newton step, in standard errors
    condition: Array  # of the Hessian scaled to a unit diagonal, within a factor of its size; inf if indefinite
    unresolved: Array  # the part of the decrement along directions whose curvature is lost in rounding
    radius: Array  # as given, or smaller if `reach` called for that


def solve(be: Backend, model: Quadratic, eps: float) -> Step:
    """Minimise g's + s'|H|s / 2 for |scale * s| <= radius.

    |H| has the absolute eigenvalues of H, so the step runs downhill along negative curvature too. Where there is
    any, the model says little about how far to go, so the radius shrinks until |s| <= reach in each coordinate.
    """
    xp, (gradient, hessian, own, scale, radius, reach) = be.xp, model
    whitener = be.whiten(hessian / (own[:, None] * own)) / own
    white = be.apply(whitener, gradient)
    condition = ((whitener * own) ** 2).sum()
    definite = condition * RESOLUTION * eps < 1
    newton = Step(
        -be.apply(whitener.T, white), xp.sqrt(white @ white), be.select(definite, condition, xp.inf), 0 * radius, radius
    )

    fits = definite & (((scale * newton.step) ** 2).sum() <= radius**2)

    def by_eigenvalues(_: Step) -> Step:
        values, vectors = be.eigh(hessian / (scale[:, None] * scale), ~fits)
        least = RESOLUTION * eps * xp.maximum(abs(values).max(), eps)
        values, slopes = xp.maximum(abs(values), least), be.apply(vectors.T, gradient / scale)

        def step_within(radius: Array) -> Array:
            def length(damping: Array) -> Array:
                return xp.sqrt(((slopes / (values + damping)) ** 2).sum())

            def tighten(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                # Newton's method on 1 / length rises to the root without overshooting (Moré and Sorensen, 1983).
                damping, count = carry
                now, part = length(damping), slopes / (values + damping)
                return damping + (now / radius - 1) / ((part / now) ** 2 / (values + damping)).sum(), count + 1

            start = xp.maximum((abs(slopes) / radius - values).max(), 0.0)
            damping, _ = be.loop(lambda c: (length(c[0]) > 1.02 * radius) & (c[1] < 30), tighten, (start, 0))
            return -be.apply(vectors, slopes / (values + damping)) / scale

        def shrink(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, _, count = carry
            shorter = xp.sqrt(((scale * step) ** 2).sum()) * xp.minimum(0.6, 2 / (abs(step) / reach).max())
            within = be.select(count == 0, radius, shorter)
            return step_within(within), within, count + 1

        step, within, _ = be.loop(
            lambda c: (c[2] == 0) | (~definite & (abs(c[0]) > reach).any() & (c[2] < 20)),
            shrink,
            (0 * slopes, radius, 0),
        )
        gains = slopes**2 / values
        return Step(
            step,
            be.select(definite, newton.decrement, xp.sqrt(gains.sum())),
            newton.condition,
            be.select(definite, newton.unresolved, xp.sqrt(xp.where(values <= least, gains, 0.0).sum())),
            within,
        )

    return be.when(~fits, by_eigenvalues, newton)
