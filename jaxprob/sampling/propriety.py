"""Finding that a posterior is improper, by following rays along which its density does not fall."""

from collections.abc import Iterator

import numpy as np

from jaxprob.errors import name_some
from jaxprob.sampling.density import Density
from jaxprob.sampling.survey import Survey

_MOST_AXES = 300
_LEVEL = 1e-3  # a fall between the two far points of a ray that counts as none
_MATERIAL = 20.0  # a plateau further below the mode than this is one that no chain would reach


def describe_improper(density: Density, found: Survey, with_hessian: bool) -> str:
    """A message that names the parameters in which the posterior is improper; "" if none was found."""
    # A search that ran off along a log scale has left no room before overflow.
    far = np.log(np.finfo(density.dtype).max) / 8
    end = np.where(density.coordinates.is_log & (not found.modes), np.clip(found.end, -far, far), found.end)
    # Exactly on a funnel's axis the density does rise for ever, so the rays start beside it.
    base = end + 1e-6 * (1 + abs(end)) * np.random.default_rng(0).standard_normal(density.size)
    lowest, marked = density.log_density(base) - _MATERIAL, np.zeros(density.size, bool)
    rays = [_axes(density, base), _ridges(density, found) if with_hessian and density.dtype == np.float64 else ()]
    for origin, step, moved in (ray for group in rays for ray in group):
        near = -density.value(base + origin + step)
        if lowest < near < np.inf and near - _LEVEL <= -density.value(base + origin + 2 * step) < np.inf:
            marked |= moved
    if not marked.any():
        return ""
    return (
        f"The posterior is improper: its density does not fall off in {name_some(density.coordinates.labels(marked))}, "
        "so it has no finite total. Add a proper prior, in log_prior or with priors=, or hold a value with fixed=."
    )


Ray = tuple[np.ndarray | float, np.ndarray, np.ndarray]  # a shift of its origin, its step, and a mask of what it moves


def _axes(density: Density, base: np.ndarray) -> Iterator[Ray]:
    """Each coordinate both ways, as far as the precision allows. In a large model, those of the smallest parameters."""
    coordinates, layout = density.coordinates, density.problem.layout
    real, log, logit = (1e30, 50.0, 15.0) if density.dtype == np.float64 else (1e15, 20.0, 7.0)
    sizes = [span.stop - span.start for _, span, _ in layout.variables]
    for i in np.argsort(np.repeat(sizes, sizes)[coordinates.kept], kind="stable")[:_MOST_AXES]:
        axis = np.arange(density.size) == i
        reach = log if coordinates.is_log[i] or coordinates.is_logit[i] else real
        yield axis * max(-base[i], 0.0), axis * (logit if coordinates.is_logit[i] else reach), axis
        yield axis * min(-base[i], 0.0), axis * -reach, axis


def _ridges(density: Density, found: Survey) -> Iterator[Ray]:
    """Among real coordinates: the way that the search went, as under separation, and the flattest direction."""
    real = ~density.coordinates.is_log & ~density.coordinates.is_logit
    if found.modes or not real.any():
        return
    hessian = density.hessian(found.end)[2][np.ix_(real, real)]
    scale = np.sqrt(abs(np.diag(hessian)))
    if not (np.isfinite(hessian).all() and scale.all()):
        return
    flattest = np.linalg.eigh(hessian / scale / scale[:, None])[1][:, 0] / scale
    for direction in (found.end[real], flattest, -flattest):
        if (size := abs(direction * scale)).any():
            # Far beyond both the posterior's width and any prior's, yet short of where rounding would bend the ray.
            length = max(1e8 / size.max(), 1e6 / (abs(direction) / (1 + abs(found.end[real]))).max())
            step, moved = np.zeros(density.size), np.zeros(density.size, bool)
            step[real], moved[real] = length * direction, size > 1e-3 * size.max()
            yield 0.0, step, moved
