"""Which rule an integral needs, by what its integrand shows: none beyond Laplace's, Gauss-Hermite, or panels."""

import itertools

import numpy as np

from jaxprob.errors import InputError
from jaxprob.marginal.kinks import refuse_mixture
from jaxprob.marginal.loss import Marginal
from jaxprob.marginal.panels import Panels
from jaxprob.marginal.pattern import Matrix
from jaxprob.marginal.rules import MAX_NODE_VALUES, Quadrature, blocks_of_terms
from jaxprob.solvers.box import Box

POINTS = (3, 5, 9, 15, 23, 35, 53, 79)
_ERROR_PER_BLOCK, _MUCH_PER_BLOCK = 1e-8, 3e-3  # in the log of its integral


class Choice:
    """Sets the rule of `loss`. `points` is the number of Gauss-Hermite nodes, or None to choose."""

    def __init__(self, loss: Marginal, box: Box, points: int | None) -> None:
        self.loss, self.box, self.points, self.pattern = loss, box, points, loss.hessians.pattern
        self._has_blocks = self.pattern.blocks is not None and (points is not None or not self.pattern.first.size)
        self._may_be_gaussian, self._is_exact = not loss.joint.latents.box.bounded.any(), False

    def describe(self) -> str:
        if isinstance(self.loss.rule, Quadrature | Panels):
            return self.loss.rule.describe()
        way = "exactly, as the model is Gaussian in them" if self._is_exact else "by the Laplace approximation"
        return f"{way}; the latent Hessian is {self.pattern.describe()}"

    def needs_nodes(self, x: np.ndarray) -> bool:
        return self.points != 1 and self._has_blocks and not self._is_gaussian(x)

    def needs_panels(self, x: np.ndarray) -> bool:
        """Whether much of the mass lies away from the modes. If so, panels become the rule."""
        loss = self.loss
        if isinstance(loss.rule, Panels) or self.points is not None or not self.needs_nodes(x):
            return isinstance(loss.rule, Panels)
        mode, terms = loss.at(x, 1e-2).mode, self._terms(x)
        if mode is None or terms is None or (panels := Panels(loss.hessians, terms)).look_concave(x, mode):
            return False
        missed = Quadrature(loss.hessians, terms, POINTS[3]).value(x, mode) - panels.value(x, mode)
        if is_needed := not abs(missed) < _MUCH_PER_BLOCK * len(mode.z):
            loss.use(panels)
        return is_needed

    def renew(self, x: np.ndarray) -> bool:
        """Set the rule that is right at `x`, and say whether that is a new one."""
        loss = self.loss
        if self._is_gaussian(x) or self.points == 1 or (mode := loss.at(x, 1e-2).mode) is None or not mode.is_found:
            return False
        if (terms := self._terms(x)) is None:
            if self.points is None:
                refuse_mixture(loss.joint, x)
                return False
            raise InputError(
                f"quadrature={self.points} needs independent blocks of integrated elements, and terms (rows of the "
                "likelihood, elements of the prior) that each belong to one, but the latent Hessian is "
                f"{self.pattern.describe()}. Use quadrature=1."
            )
        rule = self._right_rule(x, terms) if self.points is None else Quadrature(loss.hessians, terms, self.points)
        before = loss.rule
        if (
            isinstance(before, Quadrature | Panels)
            and before.points == rule.points
            and np.array_equal(before.terms, terms)
        ):
            return False
        loss.use(rule)
        return True

    def _right_rule(self, x: np.ndarray, terms: np.ndarray) -> Quadrature | Panels:
        """The first Gauss-Hermite rule that the next agrees with, unless there is none or it misses some mass."""
        hessians, mode, size = self.loss.hessians, self.loss.at(x, 1e-6).mode, self.pattern.size
        panels, tolerance = Panels(hessians, terms), _ERROR_PER_BLOCK * max(size, 10)
        if mode is None or isinstance(self.loss.rule, Panels):
            return panels
        least, most = getattr(self.loss.rule, "points", 1), MAX_NODE_VALUES // size // 4
        rules = (Quadrature(hessians, terms, points) for points in POINTS if least <= points <= most)
        for (rule, value), (_, finer) in itertools.pairwise((rule, rule.value(x, mode)) for rule in rules):
            if abs(value - finer) <= tolerance:
                is_whole = panels.look_concave(x, mode) or abs(finer - panels.value(x, mode)) <= 2 * tolerance
                return rule if is_whole else panels
        return panels

    def _terms(self, x: np.ndarray) -> np.ndarray | None:
        """As `blocks_of_terms`, near the mode, where no term is level by chance as that of a Beta(1, 1) is."""
        hessians, mode = self.loss.hessians, self.loss.at(x, 1e-2).mode
        if mode is None or not self._has_blocks:
            return None
        return blocks_of_terms(hessians, *hessians.joint.generic(self.box, x, mode.z + mode.spread() / 10))

    def _is_gaussian(self, x: np.ndarray) -> bool:
        if not self._may_be_gaussian or (mode := self.loss.at(x, np.inf).mode) is None:
            self._is_exact = False
            return False
        for reach in (3, -1e3):
            matrix, move = mode.factor.matrix, reach * mode.spread()
            _, gradient, far = self.loss.hessians.read(x, mode.z + move)
            self._may_be_gaussian &= all(np.allclose(*pair, 1e-12, 0) for pair in zip(far, matrix, strict=True))
            # A mixture's components may each have the same curvature, but not the same slope.
            sizes = self.pattern.multiply(Matrix(*map(abs, matrix)), abs(move) + 1e-6 * abs(mode.z))
            surprise = gradient - mode.gradient - self.pattern.multiply(matrix, move)
            self._may_be_gaussian &= bool((abs(surprise) <= 1e-5 * (sizes + abs(mode.gradient))).all())
        self._is_exact = self._may_be_gaussian
        return self._is_exact
