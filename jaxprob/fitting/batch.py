"""Many fits. Sound members are settled side by side in compiled code, and the others finished one at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from math import prod

import jax
import numpy as np

from jaxprob.data.batched import count_members
from jaxprob.errors import InputError
from jaxprob.fitting.cohorts import Cohort, member_layout
from jaxprob.fitting.group_kernel import GroupKernel
from jaxprob.fitting.groups import grouped_cohorts
from jaxprob.fitting.ledger import Ledger
from jaxprob.fitting.request import Request
from jaxprob.fitting.sandwich import sandwich_root
from jaxprob.fitting.single import check_indices, fit_problem
from jaxprob.fitting.zipped import zipped_cohort
from jaxprob.objective import runtime
from jaxprob.objective.hosts import local_devices
from jaxprob.objective.problem import Problem
from jaxprob.objective.rows import count_observations
from jaxprob.parameters.layout import Layout
from jaxprob.progress import Progress
from jaxprob.results.batch import BatchFit
from jaxprob.solvers import Newton
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Resume
from jaxprob.solvers.state import Exit

_TOL = 1e-7  # standard errors before the last step, which is taken for free and squares the error
# Beyond these, one member alone keeps the cores busy, and the tuned path for one fit is the faster.
_MOST_PARAMETERS, _MOST_ELEMENTS = 128, 2**21
_LEAST_SHARE = 64  # members that are worth compiling for another device of a mesh


def is_batch(request: Request) -> bool:
    return request.by is not None or _count(request) is not None


def open_batch(request: Request) -> tuple[np.ndarray | None, list[Cohort], Problem, Layout]:
    """The groups' ids, if any; the cohorts; a problem that stands for all; and every member's starting values."""
    count, groups = _count(request), None
    if request.by is None:
        cohorts = [zipped_cohort(request, count or 0)]
        whole = cohorts[0].problem
    else:
        groups, cohorts, whole = grouped_cohorts(request)
        if count not in (None, len(groups)):
            raise InputError(f"by makes {len(groups)} groups, but the batched values have {count} members.")
    return groups, cohorts, whole, member_layout(whole, request, sum(len(cohort.members) for cohort in cohorts))


def fit_batch(request: Request, progress: bool | str) -> BatchFit:
    groups, cohorts, whole, layout = open_batch(request)
    count = len(layout.start)
    box = Box.between(layout.lower, layout.upper, whole.dtype)
    ledger = Ledger(whole, layout, box, request, count)

    def alone(cohort: Cohort, member: int, work: Callable[..., object]) -> None:
        with in_member(member, groups):
            work(cohort.member(member, layout))

    for cohort in cohorts:
        for member in cohort.extremes:
            alone(cohort, member, check_indices)
    with Progress(progress, "fits", count) as bar:
        left = _fit_side_by_side([c for c in cohorts if _is_compiled(c, request)], layout, box, request, ledger, bar)
        left += [(c, member, None) for c in cohorts if not _is_compiled(c, request) for member in c.members.tolist()]
        for done, (cohort, member, resume) in enumerate(left, count - len(left) + 1):
            alone(
                cohort,
                member,
                lambda problem, m=member, r=resume: ledger.add_fit(m, fit_problem(problem, request, left=r)),
            )
            bar.update(done)
    return ledger.close(groups)


@contextlib.contextmanager
def in_member(member: int, groups: np.ndarray | None) -> Iterator[None]:
    """Say which member an error is in."""
    try:
        yield
    except InputError as error:
        name = f"member {member}" if groups is None else f"group {groups[member].item()!r}"
        raise InputError(f"In {name}: {error}") from None


def _count(request: Request) -> int | None:
    names = ("data", "weights", "sampling_weights", "init", "fixed", "cluster")
    return count_members(**{name: getattr(request, name) for name in names})


def _is_compiled(cohort: Cohort, request: Request) -> bool:
    solver, problem = request.solver, cohort.problem
    is_newton = solver is None or (isinstance(solver, Newton) and solver.tol is not None and not solver.keep_iterates)
    largest = max([problem.program.largest_value, *(prod(problem.table[name].shape) for name in problem.row_entries)])
    is_small = problem.layout.size <= _MOST_PARAMETERS and (largest <= _MOST_ELEMENTS or not runtime.on_cpu())
    is_smooth = not problem.program.kinks[1] and not (problem.prior and problem.model.prior_inputs)
    return is_newton and is_small and is_smooth and request.starts == 1 and not problem.layout.pinned.all()


def _fit_side_by_side(
    cohorts: list[Cohort], layout: Layout, box: Box, request: Request, ledger: Ledger, bar: Progress
) -> list[tuple[Cohort, int, Resume | None]]:
    """Enter the sound members in the ledger. Returns the others, each with where it got to."""
    solver = request.solver or Newton(tol=_TOL if request.dtype == np.float64 else 1e-4)
    max_steps = Newton.max_steps or 0 if solver.max_steps is None else solver.max_steps
    kernels, tol, devices = {}, solver.tol or 0, local_devices(request.mesh) or (runtime.default_device(),)
    for cohort in cohorts:
        count = min(len(devices), -(-len(cohort.members) // _LEAST_SHARE))
        for device, members in zip(devices, np.array_split(cohort.members, count), strict=False):
            with jax.default_device(device):
                kernels[GroupKernel(cohort._replace(members=members), layout, box, tol, max_steps)] = device
    left: list[tuple[Cohort, int, Resume | None]] = []
    waiting = {kernel: [kernel.cohort.members] for kernel in kernels}

    def prepare(kernel: GroupKernel) -> int:
        with jax.default_device(kernels[kernel]):
            kernel.compile()
        return 0

    def run(task: tuple[GroupKernel, np.ndarray]) -> int:
        with jax.default_device(kernels[task[0]]):
            return fit_group(*task)

    def fit_group(kernel: GroupKernel, members: np.ndarray) -> int:
        (ending, piece), problem = kernel.fit(members), kernel.cohort.problem
        if doubts := kernel.doubts:
            is_doubted = doubts.are_raised(box, ending.x, ending.on_bound, ending.root)
            ending = ending._replace(is_sound=ending.is_sound & ~is_doubted)
        weights, extras = problem.weights if piece.weights is None else piece.weights, problem.extras | piece.extras
        robust = None
        if request.covariance in ("sandwich", "clustered"):
            blocks = [(slice(None), kernel.influences(members, ending.x, ending.root))]
            robust = sandwich_root(ending.root, blocks, weights, extras, request.covariance == "clustered")
        n_obs = count_observations(weights, extras, problem.rows or problem.length)
        mass = problem.n_obs if weights is None else weights.sum(axis=-1)
        ledger.add_group(members, ending, robust, n_obs, mass)
        if not ending.is_sound.all():
            is_slow = ending.exit == Exit.RUNNING
            waiting[kernel].append(members[is_slow])
            for i in np.flatnonzero(~ending.is_sound & ~is_slow):
                resume = None
                if not (ending.exit[i] == Exit.NON_FINITE or problem.program.kinks[0] or doubts):
                    parts = ending.x, ending.exit, ending.peak, ending.last_step, ending.history[:, : ending.steps[i]]
                    resume = Resume(*(part[i].copy() for part in parts))
                left.append((kernel.cohort, int(members[i]), resume))
        return int(ending.is_sound.sum())

    is_serial = any(runtime.needs_serial(cohort.problem.program.operations) for cohort in cohorts)
    runtime.for_each(prepare, kernels, request.dtype, lambda _: None)
    # A group does not wait for its slowest members. They are run again, among their own kind.
    while pending := {
        kernel: np.sort(np.concatenate(parts)) for kernel, parts in waiting.items() if sum(map(len, parts))
    }:
        waiting, before = {kernel: [] for kernel in kernels}, int(ledger.is_settled.sum())
        queues = [
            [(kernel, part) for part in np.split(members, range(kernel.group, len(members), kernel.group))]
            for kernel, members in pending.items()
        ]
        tasks = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))  # each device in turn
        runtime.for_each(run, tasks, request.dtype, lambda done, before=before: bar.update(before + done), is_serial)  # type: ignore[misc]
    return sorted(left, key=lambda item: item[1])
