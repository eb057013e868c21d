"""The loss as a function of the coordinates and of `X @ w` apart, so that a library can do the products with X."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.blocks import Objective, effort_for
from jaxprob.objective.program import Inputs, Program, pack, weigh


class SplitRows:
    """Over all rows at once. Each result has the coordinates first, and then the rows' predictors."""

    def __init__(self, loss: Objective, design: str, span: slice) -> None:
        """`span` is where w lies among the coordinates."""
        problem, size = loss.problem, loss.size
        is_matched = loss.columns[design] is not problem.table[design]
        traced = loss.program.likelihood if is_matched or not loss.is_blocked else problem.likelihood
        self.loss, self.program = loss, Program(problem.layout, traced, problem.prior)
        self._product = next(node for node in traced.graph.nodes if traced.entries[design] in node.inputs).outputs[0]
        entries = [
            np.empty(0) if name == design else loss.columns.get(name, problem.table[name]) for name in traced.entries
        ]
        self._inputs = place(problem.inputs(traced, entries, loss.weights))
        moves = np.zeros((2 + size - (span.stop - span.start), size))
        moves[1, span] = moves[np.arange(2, len(moves)), np.r_[: span.start, span.stop : size]] = 1
        self._moves = place(to_working(moves))
        self._executables: dict[str, Any] = {}

    def gradient(self, x: np.ndarray, predictor: np.ndarray) -> tuple[float, np.ndarray]:
        packed = self._call("row gradient", self._gradient, x, predictor)
        return float(packed[0]), packed[1:]

    def curvature(self, x: np.ndarray, predictor: np.ndarray) -> np.ndarray:
        """The Hessian times: ones in the rows, ones in w, and each other coordinate."""
        return self._call("row curvature", self._curvature, x, predictor, self._moves)

    def _call(self, name: str, kernel: Callable[..., Array], x: np.ndarray, predictor: np.ndarray, *more: Any) -> Any:
        arguments = (to_working(x), to_working(predictor)), self._inputs._replace(held=self.loss.held), *more
        if name not in self._executables:
            effort = effort_for(self.program, arguments)
            self._executables[name] = runtime.compiled((name, self.program.key), kernel, *arguments, effort=effort)
        return np.asarray(self._executables[name](*arguments), float)

    def _loss(self, inputs: Inputs) -> Callable[[tuple[Array, Array]], tuple[Array, None]]:
        def split_loss(point: tuple[Array, Array]) -> tuple[Array, None]:
            known = self.program.known(point[0], inputs) | {self._product: point[1]}
            rows = self.program.likelihood.graph.evaluate(known)[0]
            return self.program.penalty(point[0], inputs) - weigh(rows, inputs.weights).sum(), None

        return split_loss

    def _gradient(self, point: tuple[Array, Array], inputs: Inputs) -> Array:
        slopes, (value, _) = self.program.gradient(self._loss(inputs), point)
        return pack(value, *slopes)

    def _curvature(self, point: tuple[Array, Array], inputs: Inputs, moves: Array) -> Array:
        product = self.program.differentiate(self._loss(inputs), point).product
        in_rows = (jnp.arange(len(moves)) == 0).astype(moves.dtype)
        return jax.vmap(lambda move, row: pack(*product((move, row * jnp.ones_like(point[1])))))(moves, in_rows)
