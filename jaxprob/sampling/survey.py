"""A look at the posterior before drawing from it: its modes, whether a Gaussian there is any guide, and starts."""

from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.fitting.single import open_box
from jaxprob.objective.blame import explain_start
from jaxprob.sampling.density import Density
from jaxprob.sampling.frames import Frame
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import Log, Outcome
from jaxprob.solvers.search import search
from jaxprob.solvers.starts import find_finite

MOST_CURVED = 1000  # parameters for which a Hessian is formed unasked
_MOST_RESTARTED = 200  # and for which other modes are looked for
_RESTARTS = 4
_STEPS, _RESTART_STEPS, _TOL = 200, 60, 1e-6
_NEGLIGIBLE = 7.0  # a mode with less than exp(-7), or 0.1%, of the mass of another gets no chain
_TRIALS = 64  # draws by which a Gaussian is judged
_SCATTER = 2.0  # starts lie within this of the default one, as in Stan; or this many standard deviations from a mode
_CHOSEN_SCATTER = 0.2  # around a start that the user chose


class Mode(NamedTuple):
    gaussian: Frame  # the Laplace approximation
    log_mass: float  # by that approximation, up to a constant


class Survey(NamedTuple):
    start: np.ndarray  # a point of finite density
    end: np.ndarray  # where the search from it ended, at a mode or not
    modes: list[Mode]  # those that matter, the heaviest first
    guides: list[Frame]  # for each, a Gaussian that is near enough to the posterior to start from
    is_gaussian: bool  # whether there is one, and it leaves little to adapt


def survey(density: Density, random: np.random.Generator, with_hessian: bool) -> Survey:
    start = _finite_start(density)
    if not with_hessian:
        return Survey(start, start, [], [], False)
    outcomes = [_climb(density, start, _STEPS)]
    if density.size <= _MOST_RESTARTED and density.problem.layout.unchosen.any():
        reach = _SCATTER * _unchosen(density)
        points = (_scatter(density, start, reach * random.uniform(-1, 1, density.size)) for _ in range(_RESTARTS))
        outcomes += [_climb(density, point, _RESTART_STEPS) for point in points]
    modes = _distinct([outcome for outcome in outcomes if _is_mode(outcome)])
    best = min(outcomes, key=lambda outcome: np.nan_to_num(outcome.value, nan=np.inf))
    # A search stalls on a kink, but the curvature there may be a good guide all the same.
    is_kinked = any(density.program.kinks)
    gaussians = [mode.gaussian for mode in modes] or (_curvature_at(density, best.x) if is_kinked else [])
    misfits = [_misfit(density, gaussian, random) for gaussian in gaussians]
    # A draw from the Gaussian should lie about size / 2 below the mode. In the neck of a funnel it is far lower.
    guides = [gaussian for gaussian, misfit in zip(gaussians, misfits, strict=True) if misfit < 5 + density.size / 2]
    is_gaussian = len(misfits) == 1 and misfits[0] < min(1.0, density.size**0.5 / 4)
    return Survey(start, modes[0].gaussian.centre if modes else outcomes[0].x, modes, guides, is_gaussian)


def dispersed_starts(density: Density, found: Survey, chains: int, random: np.random.Generator) -> np.ndarray:
    """A start for each chain, spread more widely than the posterior, so that R-hat can tell if they fail to meet."""
    if not found.guides:
        reach = np.where(_unchosen(density), _SCATTER, _CHOSEN_SCATTER)
        shifts = reach * random.uniform(-1, 1, (chains, density.size))
        return np.array([_scatter(density, found.start, shift) for shift in shifts])
    guides = (found.guides[chain % len(found.guides)] for chain in range(chains))
    return np.array([
        _scatter(density, guide.centre, guide.stretch(_SCATTER * random.standard_normal(density.size)))
        for guide in guides
    ])  # fmt: skip


def _finite_start(density: Density) -> np.ndarray:
    problem = density.problem
    box, x = open_box(problem)
    start = density.coordinates.unconstrain(box, x)
    if np.isfinite(density.log_density(start)):
        return start
    fault = explain_start(problem, x)
    nearby = find_finite(
        lambda z: bool(np.isfinite(density.log_density(z))), _no_bounds(density), start, _unchosen(density)
    )
    if nearby is None:
        raise InputError(
            f"Sampling cannot start, because {fault} at the starting values. Pass others with init=, or declare the "
            "parameters' bounds with jp.positive() or jp.interval()."
        )
    return nearby


def _unchosen(density: Density) -> np.ndarray:
    return np.asarray(density.problem.layout.unchosen[density.coordinates.kept])


def _no_bounds(density: Density) -> Box:
    return Box.between(np.full(density.size, -np.inf), np.full(density.size, np.inf), density.dtype)


def _scatter(density: Density, centre: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`centre + shift`, drawn in until its density is finite and within reach of the centre's."""
    level = density.log_density(centre)
    lowest = level - 1e3 * (density.size + abs(level))
    points = (centre + shift / 2**halvings for halvings in range(60))
    return next((point for point in points if density.log_density(point) > lowest), centre)


def _climb(density: Density, start: np.ndarray, steps: int) -> Outcome:
    try:
        return search(density, _no_bounds(density), start, _TOL, Log(steps))
    except np.linalg.LinAlgError:  # the Hessian overflowed on the way to infinity, so there is no mode this way
        return Outcome(start, density.value(start), "non_finite", np.nan)


def _is_mode(outcome: Outcome) -> bool:
    is_firm = outcome.loose is None and outcome.root is not None and outcome.root.shape[1] == len(outcome.x)
    return outcome.status == "converged" and is_firm


def _distinct(outcomes: list[Outcome]) -> list[Mode]:
    modes: list[Mode] = []
    for outcome in outcomes:
        root = np.asarray(outcome.root)
        if all(np.linalg.norm(np.linalg.solve(root, mode.gaussian.centre - outcome.x)) > 1 for mode in modes):
            modes.append(Mode(Frame(outcome.x, root), np.linalg.slogdet(root)[1] - outcome.value))
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def _curvature_at(density: Density, z: np.ndarray) -> list[Frame]:
    """The Gaussian with the Hessian at `z`, if that is positive definite."""
    try:
        root = np.linalg.inv(np.linalg.cholesky(density.hessian(z)[2])).T
    except np.linalg.LinAlgError:
        return []
    return [Frame(z, root)] if np.isfinite(root).all() else []


def _misfit(density: Density, gaussian: Frame, random: np.random.Generator) -> float:
    """How far the log density is from the Gaussian's, at all but the worst eighth of its draws."""
    noise = random.standard_normal((_TRIALS, density.size))
    drops = density.log_density(gaussian.centre) - np.array([density.log_density(z) for z in gaussian.locate(noise)])
    return float(np.sort(abs(drops - (noise**2).sum(axis=1) / 2))[-_TRIALS // 8])
