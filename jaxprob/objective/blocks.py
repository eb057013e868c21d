"""The objective that solvers call: kernels summed over blocks of rows."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import jax
import numpy as np

from jaxprob.data.entries import take_rows
from jaxprob.objective import runtime
from jaxprob.objective.predictor_hessian import predictor_kernel
from jaxprob.objective.problem import Problem, to_working
from jaxprob.objective.program import Inputs, Program, pack
from jaxprob.tracing.predictors import Cut, find_cut
from jaxprob.tracing.rows import Axes
from jaxprob.tracing.trace import Trace

_SAMPLED_SHARE = 16  # a sample has at least one row in this many
_SAMPLED_PER_PARAMETER = 24  # and enough for its Hessian to be within about 40% in every direction
_SMALL_ARRAY = 2**16  # bytes; passing a smaller NumPy array at each call is cheaper than placing it once
_QUICK_WORK = 50_000  # tangent elements below which unoptimised code wins back its compile time many times


class Objective:
    """The loss of a problem over given rows, as NumPy functions of the coordinates.

    With `axes`, the rows are independent, and are fed to one kernel of fixed shape a block at a time.
    """

    def __init__(
        self,
        problem: Problem,
        likelihood: Trace,
        axes: Axes | None = None,
        columns: Mapping[str, Any] | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        """`columns` and `weights` replace the problem's rows."""
        self.problem, self.axes = problem, axes
        self.program = (
            problem.program if likelihood is problem.likelihood else Program(problem.layout, likelihood, problem.prior)
        )
        self.size, self.eps = problem.layout.size, float(np.finfo(problem.dtype).eps)
        self.columns = columns or {name: problem.table[name] for name in problem.row_entries}
        self.weights = problem.weights if columns is None else weights
        graph = likelihood.graph
        self.block_rows = prod(graph.shape(graph.outputs[0]))
        self.rows = len(next(iter(self.columns.values()))) if axes else self.block_rows
        self._spans = _cut_into_blocks(self.rows, self.block_rows, self.columns.values())
        self.is_blocked = len(self._spans) > 1
        self._kernels: dict[Any, Any] = {}
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # a point, and the head of its result
        self._ones = np.ones(self.block_rows, problem.dtype) if self.is_blocked else None
        shared = [
            np.empty(0) if name in self.columns else problem.table[name] for name in likelihood.entries
        ]  # fmt: skip
        self._common = place(problem.inputs(likelihood, shared, None, 1 / len(self._spans)))
        self._smooth_kernels: dict[Any, Any] = {}
        self._extra_kernels: dict[str, Any] = {}
        self._spreads: Any = 0.0
        self._resident: dict[range, Inputs] = {}
        self.cut: Cut | None = None
        if axes:
            cut = find_cut(graph, axes, self.program.estimated)
            self.cut = cut if cut.predictors and 2 * cut.width < self.size else None

    @property
    def hessian_cost(self) -> float:
        """About how many gradients a Hessian costs; 1 where the overhead of a call is most of either."""
        if len(self._spans) * self.program.largest_value * self.size < 2**19:
            return 1.0
        if self.cut is None:
            return 1 + self.size / 3
        width = sum(predictor.width for predictor in self.cut.predictors)
        return 1 + self.cut.width / 3 + self.size * (width + 1) / (25 * width**0.5)

    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if self._last is not None and np.array_equal(self._last[0], x):
            return float(self._last[1][0]), self._last[1][2:].copy()
        return self._run("gradient", self.program.gradient_kernel, x)[:2]

    def hessian(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        if self.cut is None or self.axes is None:
            value, gradient, hessian = self._run("curvature", self.program.curvature_kernel, x, self._identity)
        else:
            kernel = functools.partial(predictor_kernel, self.program, self.cut, self.axes)
            value, gradient, hessian = self._run("predictors", kernel, x)
        return value, gradient, hessian

    def curvature(self, x: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Also the Hessian times `basis`. Where the Hessian is ill-conditioned, this keeps twice the digits.

        That rests on every derivative seeing the same rounded tangents, so the kernel is not fused.
        """
        is_single = basis.shape[1] == 1 and self.hessian_cost > 1  # worth a kernel of its own
        directions = np.zeros((1 if is_single else self.size, self.size), self.problem.dtype)
        directions[: basis.shape[1]] = basis.T
        value, gradient, products = self._run("basis", self.program.curvature_kernel, x, directions)
        return value, gradient, products[: basis.shape[1]].T

    def product(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a vector, with no Hessian formed."""
        return np.asarray(self.products(x, direction[None])[0])

    def products(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._run("curvature", self.program.curvature_kernel, x, to_working(directions))[2]

    @property
    def prior_inputs(self) -> Inputs:
        return self._common._replace(entries=(), constants=())

    def penalty(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The part of the loss that no row contributes, and its gradient."""
        program, arguments = self.program, (to_working(x), self.prior_inputs)

        def both(point: Any, inputs: Inputs) -> Any:
            gradient, (value, _) = program.gradient(lambda at: (program.penalty(at, inputs), None), point)
            return pack(value, gradient) / inputs.scalars[0]

        packed = np.asarray(self.compile("penalty", both, *arguments)(*arguments), float)
        return packed[0], packed[1:]

    def compile(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A function of this objective's program, looked up only once."""
        if name not in self._extra_kernels:
            self._extra_kernels[name] = runtime.compiled((name, self.program.key), function, *arguments)
        return self._extra_kernels[name]

    def with_inputs(self, **changes: Any) -> "Objective":
        """This objective with other values for what all its blocks share. Nothing is placed or compiled again."""
        other = copy.copy(self)
        other._common, other._last = self._common._replace(**changes), None
        other._resident = {span: block._replace(**changes) for span, block in self._resident.items()}
        vars(other)["_sample"] = None
        return other

    def hold(self, held: np.ndarray) -> None:
        """Change the held values in place, as along a path."""
        vars(self).update(vars(self.with_inputs(held=to_working(held))))
        self.problem.layout = self.problem.layout.at(self.problem.layout.start, held)

    def smoothed(self, x: np.ndarray, share: float) -> "Objective":
        """The objective with each kink rounded off, over a share of its argument's spread at `x`."""
        arguments = to_working(x), self._block(self._spans[0])
        spreads = np.asarray(self.compile("spreads", self.program.spreads_kernel, *arguments)(*arguments))
        # The largest so far, since every argument may be heading for its kink.
        self._spreads = (
            np.maximum(self._spreads, np.where(spreads > 0, spreads, 1.0))
            if share < 0.01
            else np.where(spreads > 0, spreads, 1.0)
        )
        other = self.with_inputs(widths=to_working(share * self._spreads))
        other.cut, other._kernels = None, self._smooth_kernels
        return other

    def influences(self, x: np.ndarray, basis: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Block by block, the rows, and the slope of each one's log-likelihood along each column of `basis`."""
        directions = np.zeros((self.size, self.size), self.problem.dtype)
        directions[: basis.shape[1]] = basis.T
        arguments = to_working(x), directions
        kernel = runtime.compiled(
            ("influence", self.program.key), self.program.influence_kernel, *arguments, self._block(self._spans[0])
        )
        for span in self._spans:
            skipped = span.start - min(span.start, self.rows - self.block_rows)
            slopes = np.asarray(kernel(*arguments, self._block(span)), np.float64)
            yield slice(span.start, span.stop), slopes[skipped : skipped + len(span), : basis.shape[1]]

    def value(self, x: np.ndarray) -> float:
        """The loss, by a kernel that is compiled already if that costs little."""
        has_hessian = self.hessian_cost == 1 and self._kernels and ("gradient",) not in self._kernels
        return (self.hessian if has_hessian else self.gradient)(x)[0]

    def log_posterior(self, x: np.ndarray, value: float) -> float:
        """What the loss `value` at `x` stands for."""
        return float(max(self.problem.n_obs, 1) * self.problem.layout.gauge(np, x) - value)

    def log_likelihood(self, x: np.ndarray, value: float) -> float:
        """The log-likelihood within the loss `value` at `x`."""
        if self.problem.prior is None:
            return self.log_posterior(x, value)
        if self._last is None or not np.array_equal(self._last[0], x):
            if self.hessian_cost > 1 and np.isfinite(value):  # spare a pass over the rows
                return self.penalty(x)[0] - value
            self.value(x)
        assert self._last is not None
        return float(self._last[1][1])

    def sample(self) -> "Objective | None":
        """An estimate of this objective from a fraction of the rows, if there are enough for that to pay."""
        return self._sample

    @functools.cached_property
    def _sample(self) -> "Objective | None":
        wanted = max(self.rows // _SAMPLED_SHARE, _SAMPLED_PER_PARAMETER * self.size)
        blocks = -(-wanted // self.block_rows)
        count = blocks * self.block_rows
        if self.axes is None or 3 * count > self.rows:
            return None
        # One row from each stretch, so that sorted or periodic data is sampled fairly.
        edges = np.arange(count + 1) * self.rows // count
        rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        weights = np.ones(count) if self.weights is None else self.weights[rows]
        columns = {name: take_rows(values, rows) for name, values in self.columns.items()}
        sample = Objective(self.problem, self.program.likelihood, self.axes, columns, weights * self.rows / count)
        sample.program, sample._kernels = self.program, self._kernels
        return sample

    @functools.cached_property
    def _identity(self) -> np.ndarray:
        return np.eye(self.size, dtype=self.problem.dtype)

    def _block(self, span: range) -> Inputs:
        if span in self._resident:
            return self._resident[span]
        # A short block at either end overlaps its neighbour, with weight 0 there.
        first = min(span.start, self.rows - self.block_rows)
        rows = slice(first, first + self.block_rows)
        weights: Any = self._ones if self.weights is None else to_working(self.weights[rows])
        if len(span) < self.block_rows:
            numbers = np.arange(first, rows.stop)
            weights = weights * ((numbers >= span.start) & (numbers < span.stop))
        entries = tuple(
            to_working(self.columns[name][rows]) if name in self.columns else shared
            for name, shared in zip(self.program.likelihood.entries, self._common.entries, strict=True)
        )
        block = self._common._replace(entries=entries, weights=weights)
        # On a CPU a block is a view. An accelerator is sent each block once, unless it has the data already.
        from_host = all(isinstance(values, np.ndarray) for values in self.columns.values())
        if not self.is_blocked or (from_host and not runtime.on_cpu()):
            block = self._resident[span] = place(block)
        return block

    def _run(
        self, name: str, kernel: Callable[..., Any], x: np.ndarray, *more: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Value, gradient and whatever rows of curvature the kernel returns, summed over the blocks."""
        point, key = x.astype(self.problem.dtype), (name, *(array.shape for array in more))
        if key not in self._kernels:
            effort = "least" if not self.is_blocked and self._is_tiny else "full"
            self._kernels[key] = runtime.compiled(
                (name, self.program.key),
                kernel,
                point,
                *more,
                self._block(self._spans[0]),
                effort=effort,
                unfused=name == "basis",
            )
        executable = self._kernels[key]

        def run(spans: Sequence[range]) -> np.ndarray:
            total = np.array(executable(point, *more, self._block(spans[0])), np.float64)
            for span in spans[1:]:
                total += np.asarray(executable(point, *more, self._block(span)))
            return total

        total = (
            np.add.reduce(
                runtime.in_parallel(run, self._spans, self.problem.dtype, runtime.needs_serial(self.program.operations))
            )
            if self.is_blocked
            else run(self._spans)
        )
        if self.problem.unscanned and not np.isfinite(total).all():
            self.problem.scan()
        self._last = x.copy(), total[: 2 + self.size].copy()
        curvature = total[2 + self.size :].reshape(-1, self.size) if self.size else np.empty((0, 0))
        return float(total[0]), total[2 : 2 + self.size], curvature

    @property
    def _is_tiny(self) -> bool:
        has_loop = any(node.name in ("scan", "while") for node in self.program.likelihood.graph.nodes)
        return not has_loop and self.program.largest_value * self.size < _QUICK_WORK


def _cut_into_blocks(rows: int, block_rows: int, columns: Iterable[Any]) -> list[range]:
    """Where there are many, blocks start on a 64-byte boundary of the widest entry, which JAX reads in place."""
    widest, first = max(columns, key=lambda values: values.nbytes, default=None), 0
    if rows >= 16 * block_rows and isinstance(widest, np.ndarray) and rows % block_rows:
        first = next((row for row in range(16) if (widest.ctypes.data + row * widest.strides[0]) % 64 == 0), 0)
    return [range(*edges) for edges in pairwise([0, *range(first or block_rows, rows, block_rows), rows])]


def place(inputs: Any) -> Any:
    """Put large arrays on the device once, not at every call."""
    least = _SMALL_ARRAY if runtime.on_cpu() else 0
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) and a.nbytes > least else a, inputs)
