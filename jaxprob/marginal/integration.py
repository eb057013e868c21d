"""One problem's marginal likelihood: finding its structure, maximising it, and checking the structure there."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxprob.errors import InputError, name_some
from jaxprob.fitting.single import open_box
from jaxprob.marginal import fences, kinks
from jaxprob.marginal.choice import POINTS, Choice
from jaxprob.marginal.joint import Joint
from jaxprob.marginal.latents import Latents
from jaxprob.marginal.loss import Marginal
from jaxprob.marginal.modes import Hessians, Mode
from jaxprob.marginal.panels import Panels
from jaxprob.marginal.rules import laplace
from jaxprob.marginal.scales import balance
from jaxprob.marginal.survey import Survey
from jaxprob.objective.problem import Problem
from jaxprob.parameters.layout import Layout
from jaxprob.solvers.box import Box
from jaxprob.solvers.geometry import measure
from jaxprob.solvers.protocols import Log, Outcome

_MOST_BALANCED, _MOST_WHITENED = 32, 200
_DIVERGENT = 1e-4  # rounding in the log determinant, beyond which the Hessian is singular
_PRIOR_GRID = np.array([-1e3, -10, -0.1, -1e-9, 1.3e-9, 0.13, 13, 1.3e3])


def hold_leaves(problem: Problem, leaves: Sequence[int], fixed: dict[str, object]) -> Problem:
    """The problem with these leaves held too, where they start."""
    layout, structure = problem.layout, problem.structure
    values = dict(
        zip((leaf.path for leaf in structure.leaves), layout.to_leaves(np, layout.start, layout.held), strict=True)
    )
    held = {structure.leaves[i].path for i in leaves}
    outer = Layout(structure, values, {**fixed, **{path: values[path] for path in held}}, problem.identified)
    outer.unchosen = np.concatenate(
        [np.zeros(0, bool), *(layout.unchosen[place.span] for place in layout.variables if place.leaf.path not in held)]
    )
    return problem.with_layout(outer)


@dataclasses.dataclass
class Integration:
    """`problem` holds the integrated leaves. `points` is the number of quadrature nodes, or None to choose."""

    problem: Problem
    latents: Latents
    points: int | None

    def __post_init__(self) -> None:
        self.joint, (self.box, self.start) = Joint(self.problem, self.latents), open_box(self.problem)
        self.method, self.z = "", self.latents.start
        self._is_known, self._in_prior = False, np.zeros(len(self.start), bool)
        for i, (_, span, held) in enumerate(self.problem.layout.places):
            if held is not None:
                self._in_prior[span] = self.problem.prior_reads(i)

    def is_finite_at(self, x: np.ndarray) -> bool:
        value, gradient, _ = self.joint.read(x, self.z, np.ones((1, len(self.z))))
        return bool(np.isfinite(value + gradient.sum()))

    def refuse_kinked_prior(self, x: np.ndarray) -> None:
        direction = np.random.default_rng(0).uniform(0.5, 1, len(self.z))
        kinks.refuse_kink(self.joint, kinks.PRIOR, x, 0 * self.z, direction, _PRIOR_GRID)

    def search(self, start: np.ndarray, tol: float | None, log: Log) -> tuple[Outcome, Box]:
        """As `maximise`, from balanced scales. A singular covariance matrix is tried again from either side."""
        self.whiten_flat(start)
        self.survey(start)
        is_kept = np.array_equal(start, balanced := self._balanced(start))
        # The curvature inside a spike says nothing of the scale beside it.
        if not (is_kept or (self.choice.needs_panels(start) and self.loss.value(start) < self.loss.value(balanced))):
            self.survey(start := balanced)
        best, box = self.maximise(start, tol, log), self.box
        is_share = ~box.held & np.isfinite(box.floor + box.ceiling)
        if (
            is_share.any()
            and best[0].status != "non_finite"
            and (best[0].loose is not None or np.any(best[0].at_bound))
        ):
            sides, x, found = np.resize([1.5, -1.5], len(start)), best[0].x, (self.method, self.loss.rule, self.z)
            for side in np.array([abs(sides), -abs(sides), sides, -sides])[: 2 * min(is_share.sum(), 2)]:
                turned = box.from_free(np, np.where(is_share, side, box.to_free(np, x)))[0]
                other = self.maximise(self._balanced(turned), tol, log)
                if other[0].value < best[0].value - (1e-5 if best[0].status == "converged" else -1e-5):
                    best, found = other, (self.method, self.loss.rule, self.z)
            self.method, rule, self.z = found
            self.loss.use(rule)
        return best

    def whiten_flat(self, x: np.ndarray) -> None:
        """Fixed effects in raw units may be so nearly collinear that their determinant would lose its digits."""
        joint, latents, z = self.joint, self.latents, self.z
        is_flat = np.repeat([not self.problem.prior_reads(i) for i in latents.leaves], list(map(len, latents.free)))
        index = np.flatnonzero(is_flat & ~latents.box.bounded)
        if not 0 < len(index) <= _MOST_WHITENED or joint.basis is not None:
            return

        def curvature(_: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            seeds = np.zeros((basis.shape[1], 1, len(z)))
            seeds[:, 0, index] = basis.T
            return 0.0, np.zeros(len(index)), np.array([joint.read(x, z, seed)[2][index] for seed in seeds]).T

        loss: Any = SimpleNamespace(curvature=curvature, eps=np.finfo(float).eps)
        hessian, own = curvature(x, np.eye(len(index)))[2], z[index]
        if not (np.diagonal(hessian) >= 0).all():
            return
        geometry = measure(loss, own, hessian, np.ones(len(index), bool), np.ones(len(index)))
        if geometry.refined and geometry.rising.shape[1] == len(index):
            joint.basis, self.z = (index, geometry.rising), z.copy()
            self.z[index] = np.linalg.solve(geometry.rising, own)

    def _balanced(self, x: np.ndarray) -> np.ndarray:
        scales = np.flatnonzero(fences.is_half_line(self.box) & self.box.inside(x))
        others = (i for i in range(len(self.problem.structure.leaves)) if i not in self.latents.leaves)
        scales = scales[self._in_prior[scales]] if any(map(self.problem.prior_reads, others)) else scales
        return balance(self.loss.hessians, self.box, x, self.z, scales[:_MOST_BALANCED])

    def maximise(
        self, start: np.ndarray, tol: float | None, log: Log, box: Box | None = None, is_checked: bool = True
    ) -> tuple[Outcome, Box]:
        """Also the box whose inner limits the outcome's bounds are. Unless `is_checked`, only its value counts."""
        x, box = start, box or self.box
        for attempt in range(3):
            if attempt or not hasattr(self, "loss"):
                self.survey(x, is_dense=attempt == 2)
            loss, layout = self.loss, self.problem.layout
            tol = tol or (1e-7 if loss.is_small else 1e-4)
            if len(x) and not self._is_known and self.choice.needs_nodes(x) and not self.choice.needs_panels(x):
                x = fences.approach(loss, box, x, log)  # by Laplace's rule, which is cheap
            self.choice.renew(x)
            for _ in range(len(POINTS) + 2):
                outcome, fenced = fences.maximise(loss, layout, box, x, tol if is_checked else None, log)
                x = outcome.x
                if not self.choice.renew(x):
                    break
            is_verified, self.method = self._is_verified(x), self.choice.describe()
            if is_verified:
                self._is_known = True
                return outcome, fenced
            x, self._is_known = x if outcome.status == "converged" else start, False
        return outcome._replace(status="stalled"), fenced

    def survey(self, x: np.ndarray, is_dense: bool = False) -> None:
        pattern = Survey(self.joint, *self.joint.generic(self.box, x, self.z)).pattern(is_dense)
        self.loss = Marginal(Hessians(self.joint, pattern), self.box, self.z, self.box.bounded | self._in_prior)
        self.choice = Choice(self.loss, self.box, self.points)

    def mode(self, x: np.ndarray) -> Mode | None:
        return self.loss.at(x).mode

    def _is_verified(self, x: np.ndarray) -> bool:
        """Whether the pattern holds at the mode and near it. Refuses a model that cannot be integrated at all."""
        if (mode := self.mode(x)) is None:
            return True
        if isinstance(rule := self.loss.rule, Panels) and mode.is_found:
            self.loss.restart(rule.peaks(x, mode))
            self._refuse_infinite(rule.tails > 0.01)
            mode = self.mode(x) or mode
        self.z, hessians, spread = mode.z, self.loss.hessians, mode.spread()
        near = mode.z + spread / 100
        if not Survey(self.joint, x, near).agrees(hessians.pattern, hessians.read(x, near)[2]):
            return False
        kinks.refuse_kink(self.joint, kinks.LIKELIHOOD, x, mode.z, spread, np.array([-0.5, -1e-6, 1.3e-6, 0.6]))
        if self.loss.rule is laplace and (not mode.is_found or self.loss.noise(x) > _DIVERGENT):
            looseness = hessians.pattern.diagonal(mode.factor.inverse) / spread**2
            if looseness.max() > 100 and not all(map(self.problem.prior_reads, self.latents.leaves)):
                self._refuse_infinite(looseness > looseness.max() / 100)
        return True

    def _refuse_infinite(self, is_culprit: np.ndarray) -> None:
        if names := name_some(self.problem.structure.label(i) for i in self.latents.elements[is_culprit]):
            raise InputError(
                f"The integral over {names} is infinite: neither the data nor a prior determines them. Drop a "
                "redundant column, or give them a prior."
            )
