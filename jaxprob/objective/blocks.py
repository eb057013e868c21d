"""The objective that solvers call: kernels summed over blocks of rows."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import jax
import numpy as np

from jaxprob.objective import runtime
from jaxprob.objective.arguments import place, to_working
from jaxprob.objective.feed import Feed
from jaxprob.objective.predictor_hessian import predictor_kernel
from jaxprob.objective.problem import Problem
from jaxprob.objective.program import Inputs, Program, pack
from jaxprob.objective.rows import Rows, sample_size
from jaxprob.solvers.dispatch import MAX_DENSE
from jaxprob.tracing.predictors import Cut, find_cut
from jaxprob.tracing.rows import Axes
from jaxprob.tracing.trace import Trace

_QUICK_WORK = 50_000  # tangent elements below which unoptimised code wins back its compile time many times
_TINY_ARGUMENT, _SMALL_ARGUMENT = 2**8, 2**15  # elements, likewise
_READING_COST = 8  # gradients that it takes to read rows from a file


def effort_for(program: Program, arguments: Any) -> str:
    """How hard to optimise a kernel whose work is a few passes over its arguments."""
    size = max(np.size(part) for part in jax.tree.leaves(arguments))
    if size > _SMALL_ARGUMENT or {"scan", "while"} & program.operations:
        return "full"
    return "least" if size < _TINY_ARGUMENT else "lean"


class Objective:
    """The loss of a problem over given rows, as NumPy functions of the coordinates.

    A likelihood that was traced on another number of rows has them independent, and is fed a block at a time.
    """

    _is_sample = False

    def __init__(self, problem: Problem, likelihood: Trace, axes: Axes | None = None, rows: Rows | None = None) -> None:
        """`rows` replace the problem's."""
        self.problem, self.axes = problem, axes
        self.program = (
            problem.program if likelihood is problem.likelihood else Program(problem.layout, likelihood, problem.prior)
        )
        self.size, self.eps = problem.layout.size, float(np.finfo(problem.dtype).eps)
        graph, parts = likelihood.graph, problem.parts
        self.block_rows = prod(graph.shape(graph.outputs[0]))
        self.columns, self.weights = rows = rows or problem.counted()
        if parts is None:
            self._take([rows], rows.count if axes else self.block_rows)
        elif parts.is_kept:
            self._take([part.counted() for part in parts.load()], parts.rows)
        else:
            self._take(None, parts.rows)
        self._kernels: dict[Any, Any] = {}
        self._smooth_kernels: dict[Any, Any] = {}
        self._extra_kernels: dict[str, Any] = {}
        shared = [np.empty(0) if name in self.columns else problem.table[name] for name in likelihood.entries]
        self._common = place(problem.inputs(likelihood, shared, None))
        self._placed: dict[Any, Inputs] = {}
        self._spreads: Any = 0.0
        self.cut: Cut | None = None
        if axes:
            cut = find_cut(graph, axes, self.program.estimated)
            self.cut = cut if cut.predictors and 2 * cut.width < self.size else None

    @property
    def hessian_cost(self) -> float:
        """About how many gradients a Hessian costs; 1 where the overhead of a call is most of either."""
        return 1 + self._extra_cost / (_READING_COST if self._feeds is None else 1)

    @property
    def has_threads(self) -> bool:
        """Whether a pass keeps the cores busy, so that idle BLAS threads would be in its way."""
        return self.is_blocked or self.size > MAX_DENSE

    @property
    def _extra_cost(self) -> float:
        if -(-self.rows // self.block_rows) * self.program.largest_value * self.size < 2**19:
            return 0.0
        if self.cut is None:
            return self.size / 3
        width = sum(predictor.width for predictor in self.cut.predictors)
        return self.cut.width / 3 + self.size * (width + 1) / (25 * width**0.5)

    def gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if self._last is not None and np.array_equal(self._last[0], x) and not np.isnan(self._last[1][2:]).all():
            return float(self._last[1][0]), self._last[1][2:].copy()
        return self._run("gradient", x)[:2]

    def hessian(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return self._run("curvature", x, self._identity) if self.cut is None else self._run("predictors", x)

    def curvature(self, x: np.ndarray, basis: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Also the Hessian times `basis`. Where the Hessian is ill-conditioned, this keeps twice the digits.

        That rests on every derivative seeing the same rounded tangents, so the kernel is not fused.
        """
        is_single = basis.shape[1] == 1 and self.hessian_cost > 1  # worth a kernel of its own
        directions = np.zeros((1 if is_single else self.size, self.size), self.problem.dtype)
        directions[: basis.shape[1]] = basis.T
        value, gradient, products = self._run("basis", x, directions)
        return value, gradient, products[: basis.shape[1]].T

    def product(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The Hessian times a vector, with no Hessian formed."""
        return np.asarray(self.products(x, direction[None])[0])

    def products(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self._run("curvature", x, to_working(directions))[2]

    @property
    def held(self) -> Any:
        return self._common.held

    @property
    def prior_inputs(self) -> Inputs:
        return self._common._replace(entries=(), constants=())

    def penalty(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The part of the loss that no row contributes, and its gradient."""
        program, arguments = self.program, (to_working(x), self.prior_inputs)

        def both(point: Any, inputs: Inputs) -> Any:
            gradient, (value, _) = program.gradient(lambda at: (program.penalty(at, inputs), None), point)
            return pack(value, gradient)

        packed = np.asarray(self.compile("penalty", both, *arguments)(*arguments), float)
        return packed[0], packed[1:]

    def compile(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A function of this objective's program, looked up only once."""
        if name not in self._extra_kernels:
            effort = effort_for(self.program, arguments)
            self._extra_kernels[name] = runtime.compiled((name, self.program.key), function, *arguments, effort=effort)
        return self._extra_kernels[name]

    def with_inputs(self, **changes: Any) -> "Objective":
        """This objective with other values for what all its blocks share. No rows are placed or compiled for again."""
        other = copy.copy(self)
        other._common, other._last, other._placed = self._common._replace(**changes), None, {}
        vars(other)["_sample"] = None
        return other

    def hold(self, held: np.ndarray) -> None:
        """Change the held values in place, as along a path."""
        vars(self).update(vars(self.with_inputs(held=to_working(held))))
        self.problem.layout = self.problem.layout.at(self.problem.layout.start, held)

    def smoothed(self, x: np.ndarray, share: float) -> "Objective":
        """The objective with each kink rounded off, over a share of its argument's spread at `x`."""
        found = []
        if (feed := next(iter(self.feeds()), None)) is not None:
            arguments = to_working(x), self.block(feed, feed.spans[0])
            found.append(np.asarray(self.compile("spreads", self.program.spreads_kernel, *arguments)(*arguments)))
        spreads = next(filter(len, self.problem.hosts.gather("spreads", found)))[0]
        spreads = np.where(spreads > 0, spreads, 1.0)
        # The largest so far, since every argument may be heading for its kink.
        self._spreads = np.maximum(self._spreads, spreads) if share < 0.01 else spreads
        other = self.with_inputs(widths=to_working(share * self._spreads))
        other.cut, other._kernels = None, self._smooth_kernels
        return other

    def influences(self, x: np.ndarray, basis: np.ndarray, rows: Rows) -> Iterator[tuple[slice, np.ndarray]]:
        """Block by block, the rows, and the slope of each one's log-likelihood along each column of `basis`."""
        directions = np.zeros((self.size, self.size), self.problem.dtype)
        directions[: basis.shape[1]] = basis.T
        feed = Feed(rows, self.block_rows) if rows.columns else next(iter(self.feeds()))
        for span in feed.spans:
            arguments = to_working(x), directions, self.block(feed, span)
            slopes = self.compile("influence", self.program.influence_kernel, *arguments)(*arguments)
            own = slice(span.start, min(span.stop, feed.count))
            yield own, np.asarray(slopes, np.float64)[feed.skipped(span) :][: own.stop - own.start, : basis.shape[1]]

    def value(self, x: np.ndarray) -> float:
        """The loss, by a kernel that is compiled already if that costs little."""
        if "while" in self.program.operations:  # as in an ODE, whose adjoint may never end at a far point
            return self._run("value", x)[0]
        has_hessian = self.hessian_cost == 1 and self._kinds and "gradient" not in self._kinds
        return (self.hessian if has_hessian else self.gradient)(x)[0]

    def log_posterior(self, x: np.ndarray, value: float) -> float:
        """What the loss `value` at `x` stands for."""
        return float(max(self.problem.n_obs, 1) * self.problem.layout.gauge(np, x) - value)

    def log_likelihood(self, x: np.ndarray, value: float) -> float:
        """The log-likelihood within the loss `value` at `x`."""
        if self.problem.prior is None:
            return self.log_posterior(x, value)
        if self._last is None or not np.array_equal(self._last[0], x):
            if not self._is_tiny and np.isfinite(value):  # spare a pass over the rows
                return self.penalty(x)[0] - value
            self.value(x)
        assert self._last is not None
        return float(self._last[1][1])

    def sample(self) -> "Objective | None":
        """An estimate of this objective from a fraction of the rows, if there are enough for that to pay."""
        return self._sample

    @functools.cached_property
    def _sample(self) -> "Objective | None":
        sample, parts = copy.copy(self), self.problem.parts
        count = -(-sample_size(self.rows, self.size) // self.block_rows) * self.block_rows
        if parts is not None and parts.sample_rows:
            sample._take(parts.sample, parts.sample_rows)
        elif parts is None and self.axes is not None and 3 * count <= self.rows:
            sample._take([Rows(self.columns, self.weights).sample(count)], count)
        else:
            return None
        vars(sample).update(_sample=None, _is_sample=True)
        return sample

    def feeds(self) -> Iterable[Feed]:
        """Of this process's rows."""
        if self._feeds is not None or self.problem.parts is None:
            return self._feeds or []
        return (Feed(part.counted(), self.block_rows, self.problem.devices, True) for part in self.problem.parts.load())

    def shared_inputs(self, device: Any, has_prior: bool) -> Inputs:
        """All but the rows. One block of each pass has the prior."""
        if (device, has_prior) not in self._placed:
            common = (
                self._common
                if has_prior
                else self._common._replace(scalars=self._common.scalars * np.arange(2, dtype="f4"))
            )
            self._placed[device, has_prior] = common if device is None else place(common, device)
        return self._placed[device, has_prior]

    def block(self, feed: Feed, span: range, has_prior: bool = False) -> Inputs:
        (entries, weights), common = feed.block(span), self.shared_inputs(feed.device_of(span), has_prior)
        shared = zip(self.program.likelihood.entries, common.entries, strict=True)
        return common._replace(entries=tuple(entries.get(name, other) for name, other in shared), weights=weights)

    def _take(self, given: list[Rows] | None, count: int) -> None:
        """Make these the rows, of `count` over all processes; None to read them at each pass."""
        self.rows, self.is_blocked = count, count > self.block_rows
        is_part, devices = self.problem.parts is not None, self.problem.devices
        self._feeds = None if given is None else [Feed(rows, self.block_rows, devices, is_part) for rows in given]
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # a point, and the head of its result
        self._kinds: set[str] = set()

    @functools.cached_property
    def _identity(self) -> np.ndarray:
        return np.eye(self.size, dtype=self.problem.dtype)

    def _run(self, kind: str, x: np.ndarray, *directions: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Value, gradient and whatever rows of curvature the kernel returns, summed over the blocks."""
        problem = self.problem

        if problem.journal is None:
            total = self._own_total(kind, x, *directions)
        else:
            question = kind, x, directions, self.rows, problem.prior is None, self._common.held, self._common.widths
            total = problem.journal.recall(question, lambda: self._own_total(kind, x, *directions))
        if problem.hosts.count > 1:
            total = problem.hosts.add_up(kind, total, np.concatenate([x, problem.layout.held]))
        if problem.unscanned and not np.isfinite(total).all():
            problem.scan()
        self._last, self._kinds = (x.copy(), total[: 2 + self.size].copy()), self._kinds | {kind}
        curvature = total[2 + self.size :].reshape(-1, self.size) if self.size else np.empty((0, 0))
        return float(total[0]), total[2 : 2 + self.size], curvature

    def _own_total(self, kind: str, x: np.ndarray, *directions: np.ndarray) -> np.ndarray:
        """Over this process's rows."""
        if (parts := self.problem.parts) is None:
            return self._add_up(next(iter(self.feeds())), True, kind, x, *directions)
        lines = len(directions[0]) if directions else {"predictors": self.size, "diagonal": 1, "doubts": 1}.get(kind, 0)
        total = np.zeros(2 + self.size * (1 + lines))
        for number, feed in enumerate(self.feeds()):
            total += self._add_up(feed, parts.is_first and not number, kind, x, *directions)
        return total

    def _add_up(self, feed: Feed, has_prior: bool, kind: str, x: np.ndarray, *directions: np.ndarray) -> np.ndarray:
        point, dtype = x.astype(self.problem.dtype), self.problem.dtype

        def call(span: range) -> np.ndarray:
            block = self.block(feed, span, has_prior and not span.start)
            return np.asarray(
                self._kernel(kind, feed.device_of(span), point, *directions, block)(point, *directions, block)
            )

        def run(spans: Sequence[range]) -> np.ndarray:
            return functools.reduce(np.add, map(call, spans[1:]), np.array(call(spans[0]), np.float64))

        if kind not in self._kinds and (len(feed.spans) > 1 or self._is_sample) and feed.devices[0] is None:
            self._compile_ahead(kind, point, directions, self.block(feed, feed.spans[0]))
        if len(feed.spans) == 1:
            return run(feed.spans)
        is_serial = runtime.needs_serial(self.program.operations)
        return np.asarray(np.add.reduce(runtime.in_parallel(run, feed.spans, dtype, is_serial)))

    def _compile_ahead(self, kind: str, point: np.ndarray, directions: Sequence[np.ndarray], block: Inputs) -> None:
        """So that the threads do not all compile it. Gradients follow a costly Hessian, so they compile beside it."""
        tasks = [lambda: self._kernel(kind, None, point, *directions, block)]
        if not self._kernels and kind in ("predictors", "curvature") and (self._is_sample or self.hessian_cost > 2):
            tasks.append(lambda: self._kernel("gradient", None, point, block))
        runtime.together(tasks, self.problem.dtype)

    def _kernel(self, kind: str, device: Any, *arguments: Any) -> Any:
        key = kind, device, arguments[-1].weights is None, *(array.shape for array in arguments[1:-1])
        if key not in self._kernels:
            program = self.program
            kernel: Any = {"value": program.value_kernel, "gradient": program.gradient_kernel}.get(
                kind, program.curvature_kernel
            )
            if kind == "predictors" and self.cut is not None and self.axes is not None:
                kernel = functools.partial(predictor_kernel, program, self.cut, self.axes)
            effort = "least" if not self.is_blocked and self._is_tiny else "full"
            with jax.default_device(device or jax.config.jax_default_device):  # type: ignore[attr-defined,unused-ignore]
                self._kernels[key] = runtime.compiled(
                    (kind, program.key), kernel, *arguments, effort=effort, unfused=kind == "basis"
                )
        return self._kernels[key]

    @property
    def _is_tiny(self) -> bool:
        has_loop = {"scan", "while"} & self.program.operations
        return not has_loop and self.program.largest_value * self.size < _QUICK_WORK
