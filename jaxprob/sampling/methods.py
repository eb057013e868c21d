"""The three ways to draw, each from a surveyed density to points and what is wrong with them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError, name_some, require_choice, require_count
from jaxprob.objective import runtime
from jaxprob.progress import Progress
from jaxprob.sampling import nuts
from jaxprob.sampling.adaptation import diagonal_root
from jaxprob.sampling.density import Density
from jaxprob.sampling.frames import Frame
from jaxprob.sampling.propriety import describe_improper
from jaxprob.sampling.survey import MOST_CURVED, Survey, dispersed_starts, survey
from jaxprob.sampling.variational import fit_gaussian

_ALWAYS_DENSE = 200  # parameters; with more, a dense mass matrix must be no larger than the data
_USUALLY_FULL_RANK = 50
_MOST_DENSE = 5000
_NARROWEST = 1.5  # the factor by which correlations may widen a parameter before mean-field is no summary of it
_OWN_OPTIONS = {"nuts": ("warmup", "target_acceptance", "max_tree_depth", "mass"), "laplace": (), "vi": ("family",)}


@dataclass(frozen=True)
class Options:
    """The arguments of `sample` that say how to draw, checked."""

    method: str
    draws: int
    chains: int
    warmup: int | None
    target_acceptance: float | None
    max_tree_depth: int | None
    mass: str | None
    family: str | None
    progress: bool | str

    def __post_init__(self) -> None:
        require_choice("method", self.method, tuple(_OWN_OPTIONS))
        require_count("draws", self.draws, least=4)  # R-hat needs a variance in each half of a chain
        require_count("chains", self.chains)
        require_count("warmup", 0 if self.warmup is None else self.warmup, least=0)
        require_count("max_tree_depth", 1 if self.max_tree_depth is None else self.max_tree_depth)
        require_choice("mass", self.mass, (None, "dense", "low-rank", "diagonal"))
        require_choice("family", self.family, (None, "full-rank", "mean-field"))
        require_choice("progress", self.progress, ("auto", True, False))
        if (self.max_tree_depth or 0) > 20:
            raise InputError(f"max_tree_depth must be at most 20, a million steps a draw, not {self.max_tree_depth}.")
        target = self.target_acceptance
        if target is not None and not (isinstance(target, float | np.floating) and 0 < target < 1):
            raise InputError(f"target_acceptance must be between 0 and 1, such as 0.95, not {target!r}.")
        for method, names in _OWN_OPTIONS.items():
            for name in names:
                if method != self.method and getattr(self, name) is not None:
                    raise InputError(f'{name} is an option of method="{method}", not of method="{self.method}".')


@dataclass
class Drawn:
    points: np.ndarray  # (chains, draws, size)
    description: str
    troubles: list[str]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    pareto_k: float | None = None


class _Found(NamedTuple):
    survey: Survey
    troubles: list[str]


def _look(density: Density, random: np.random.Generator, with_hessian: bool) -> _Found:
    found = survey(density, random, with_hessian)
    improper = describe_improper(density, found, with_hessian)
    if improper and not found.modes:
        raise InputError(improper)
    return _Found(found, [improper + " These draws stay around a local mode, or drift."] if improper else [])


def _require_small(density: Density, what: str, instead: str) -> None:
    if density.size > _MOST_DENSE:
        raise InputError(f"{what} takes at most {_MOST_DENSE:,} parameters, not {density.size:,}. Use {instead}.")


def draw_nuts(density: Density, options: Options, random: np.random.Generator) -> Drawn:
    size, depth = density.size, options.max_tree_depth or 10
    data_size = sum(np.size(entry) for entry in density.given.inputs.entries)
    is_cheap = size <= _ALWAYS_DENSE or (size <= MOST_CURVED and size**2 <= data_size)
    mass = options.mass or ("dense" if is_cheap else "low-rank")
    if dense := mass == "dense":
        _require_small(density, 'mass="dense"', 'mass="low-rank"')
    with_hessian = dense or is_cheap
    tasks = (
        lambda: nuts.compile_kernel(density, mass, depth),
        lambda: (density.gradient_kernel, with_hessian and density.curvature_kernel),
    )
    kernel, _ = runtime.together(tasks, density.dtype)
    found, troubles = _look(density, random, with_hessian)
    starts = dispersed_starts(density, found, options.chains, random)
    if found.guides:
        root = found.guides[0].root if dense else diagonal_root(found.guides[0].spread, mass)
    else:
        root = diagonal_root(_guess_scales(density, starts), mass)
    is_easy = found.is_gaussian and dense
    warmup = (200 if is_easy else 1000) if options.warmup is None else options.warmup
    target = options.target_acceptance or (0.8 if found.is_gaussian else 0.95)
    with Progress(options.progress, "draws", options.chains * (warmup + options.draws)) as bar:
        chains = nuts.Chains(density, kernel, starts, random, bar.update)
        points, stats = chains.run(root, nuts.Settings(options.draws, warmup, target), is_easy)

    if count := stats["diverging"].sum():
        troubles.append(
            f"{count:,} of {stats['diverging'].size:,} transitions diverged, so the draws may miss part of the "
            f"posterior. Raise target_acceptance above {target:g}, write group effects as scale * z with z standard "
            "normal, and declare any bounds in the parameters' specs."
        )
    if len(found.modes) > 1:
        troubles.append(_several_modes(density, found) + " Chains may not visit them in the right proportions.")
    description = (
        f"NUTS after {warmup:,} warmup steps, with a {mass} mass matrix"
        f"{' seeded from the Hessian' * bool(found.guides)} and a target acceptance of {target:g}."
    )
    if (cut := np.mean(stats["tree_depth"] >= depth)) > 0.01:
        description += f" {cut:.0%} of trajectories reached max_tree_depth={depth}; a larger one may mix better."
    return Drawn(points, description, troubles, stats)


def _guess_scales(density: Density, points: np.ndarray) -> np.ndarray:
    """With no Hessian to go by: short where the density is steep."""
    slopes = np.mean([abs(density.gradient(point)[1]) for point in points], axis=0)
    return np.asarray(np.maximum(slopes, 1.0) ** -0.5)


def _several_modes(density: Density, found: Survey) -> str:
    first, second = (mode.gaussian for mode in found.modes[:2])
    gaps = abs(first.centre - second.centre) / first.spread
    return (
        f"The posterior has at least {len(found.modes)} modes, which differ most in "
        f"{density.coordinates.labels(gaps == gaps.max())[0]}. Order a mixture's components with jp.ordered, or "
        "choose one mode with init=."
    )


def draw_laplace(density: Density, options: Options, random: np.random.Generator) -> Drawn:
    _require_small(density, 'method="laplace"', 'method="vi" or "nuts"')
    found = _look(density, random, with_hessian=True)
    if not found.survey.modes:
        cause = "it may be on a kink" if any(density.program.kinks) else "a funnel has none"
        raise InputError(
            f'method="laplace" needs a smooth mode, and found none ({cause}). Use method="nuts" or "vi", or pass a '
            f"start with init={' and use float64' * (density.dtype == np.float32)}."
        )
    description = "A Gaussian at the mode, in unconstrained coordinates."
    return _draw_gaussian(density, found.survey.modes[0].gaussian, description, found, options, random)


def draw_vi(density: Density, options: Options, random: np.random.Generator) -> Drawn:
    family = options.family or ("full-rank" if density.size <= _USUALLY_FULL_RANK else "mean-field")
    if is_full := family == "full-rank":
        _require_small(density, 'family="full-rank"', 'family="mean-field"')
    found = _look(density, random, is_full or density.size <= MOST_CURVED)
    if found.survey.guides:
        centre, pace = found.survey.guides[0]
        # For a Gaussian posterior, the mean-field answer has the conditional deviations.
        root = pace if is_full else 1 / np.linalg.norm(np.linalg.inv(pace), axis=0)
    else:
        centre = found.survey.start
        scales = _guess_scales(density, dispersed_starts(density, found.survey, 4, random))
        root = pace = np.diag(scales) if is_full else scales
    with Progress(options.progress, "steps") as bar:
        fitted = fit_gaussian(density, Frame(centre, root), pace, random, bar.update)
    if not fitted.converged:
        found.troubles.append(f"The variational fit was still changing after {fitted.steps:,} steps.")
    # Pareto k often misses one long direction among many good ones, but the Hessian shows it.
    if (is_narrow := Frame(centre, pace).spread > _NARROWEST * Frame(centre, root).spread).any():
        found.troubles.append(
            f"Mean-field ignores correlations, which makes {name_some(density.coordinates.labels(is_narrow))} too "
            'narrow. Use family="full-rank".'
        )
    description = f"A {family} Gaussian in unconstrained coordinates, fitted in {fitted.steps:,} steps."
    return _draw_gaussian(density, fitted.gaussian, description, found, options, random)


def _draw_gaussian(
    density: Density, gaussian: Frame, description: str, found: _Found, options: Options, random: np.random.Generator
) -> Drawn:
    noise = random.standard_normal((options.chains * options.draws, density.size))
    points, log_density = gaussian.locate(noise), np.empty(len(noise))

    def evaluate(first: int) -> int:
        log_density[first : first + 16] = values = [density.log_density(z) for z in points[first : first + 16]]
        return len(values)

    with Progress(options.progress, "draws", len(points)) as bar:
        runtime.for_each(evaluate, range(0, len(points), 16), density.dtype, bar.update, density.is_serial)
    log_ratio, troubles = log_density + (noise**2).sum(axis=1) / 2, found.troubles
    k = pareto_k(log_ratio, rounding=1e3 * density.eps * (density.size + abs(np.median(log_density))))
    # Vehtari, Simpson, Gelman, Yao and Gabry (2024): fewer draws can vouch only for a smaller k.
    if not k <= (limit := min(0.7, 1 - 1 / np.log10(len(points)))):
        troubles.append(f'The approximation is poor: its Pareto k is {k:.2f}, above {limit:.2g}. Use method="nuts".')
    if count := np.isinf(log_density).sum():
        troubles.append(f"{count:,} of {len(points):,} draws lie where the posterior's density is zero or undefined.")
    if len(found.survey.modes) > 1:
        troubles.append(_several_modes(density, found.survey) + " These draws describe one.")
    shape = options.chains, options.draws
    stats = {"lp": log_density.reshape(shape), "log_ratio": log_ratio.reshape(shape)}
    return Drawn(points.reshape(*shape, -1), description, troubles, stats, k)


def pareto_k(log_ratio: np.ndarray, rounding: float) -> float:
    """The shape of the upper tail of the importance ratios. Ratios that differ only by `rounding` have no tail."""
    if not np.isfinite(np.median(log_ratio)):
        return np.inf
    if np.ptp(log_ratio) < min(rounding, 0.05):
        return 0.0
    from blackjax.diagnostics import psis_weights

    with runtime.precision(np.dtype(float)):
        shape = runtime.compiled("pareto_k", lambda ratios: psis_weights(ratios)[1], log_ratio, effort="least")
        return float(np.nan_to_num(np.asarray(shape(log_ratio)), nan=np.inf, posinf=np.inf))


METHODS = {"nuts": draw_nuts, "laplace": draw_laplace, "vi": draw_vi}
