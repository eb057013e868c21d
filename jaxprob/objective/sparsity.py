"""The L1 part of a prior, read off its slopes on either side of zero, however it was written."""

from typing import Any

import numpy as np

from jaxprob.objective.arguments import to_working
from jaxprob.objective.blocks import Objective
from jaxprob.objective.subset import subsets_of
from jaxprob.solvers.box import Box
from jaxprob.solvers.protocols import L1, tiny_for

_ROOTS = frozenset({"sqrt", "pow", "rsqrt"})


def find_l1(loss: Objective, held: np.ndarray) -> L1 | None:
    """None unless some coordinates have a kink at zero whose size does not depend on any such coordinate.

    Group and fused penalties look the same one coordinate at a time, but fail with other signs, sizes and neighbours.
    """
    problem, program = loss.problem, loss.program
    layout, prior = problem.layout, problem.prior
    if prior is None:
        return None
    varying = prior.graph.downstream(program.estimated_in(prior))
    if not program.kinks[1] and not any(n.name in _ROOTS and n.inputs[0] in varying for n in prior.graph.nodes):
        return None
    tiny, random = tiny_for(loss.eps), np.random.default_rng(0)

    def jumps(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        arguments = to_working(x), to_working(offsets), loss.prior_inputs
        return np.asarray(loss.compile("jumps", program.jumps, *arguments)(*arguments), float)

    box, start = Box.between(layout.lower, layout.upper, problem.dtype).place(np, layout.start, layout.pinned)
    generic = box.from_free(
        np, box.to_free(np, np.nan_to_num(start, posinf=0, neginf=0)) + random.uniform(0.1, 0.3, layout.size)
    )[0]
    candidates = (layout.lower < 0) & (layout.upper > 0) & ~held
    for leaf, span, _ in layout.variables:
        candidates[span] &= leaf.spec.domain.elementwise
    mask = jumps(generic, candidates * tiny) > tiny**0.5
    weights = jumps(generic, mask * tiny)
    if not mask.any() or not np.isfinite(weights).all():
        return None
    half = random.permutation(np.cumsum(mask) % 2 == 0) if mask.sum() > 2 else np.cumsum(mask) % 2 == 0
    for chosen in (mask, mask & half, mask & ~half):
        offsets = chosen * tiny * random.uniform(1, 2, layout.size) * random.choice([-1, 1], layout.size)
        if not np.allclose(jumps(generic, offsets)[chosen], weights[chosen], rtol=1e4 * loss.eps, atol=0):
            return None
    known: list[Any] = [None, weights]  # the held values at which the weights were last read, and those
    read = [
        span
        for (_, span, free), slot in zip(layout.places, prior.leaves, strict=True)
        if free is not None and slot in prior.graph.used
    ]
    is_steady = all(mask[span].all() for span in read)  # or else the weights may depend on a scale

    def weights_at(x: np.ndarray) -> np.ndarray:
        if not is_steady or known[0] is not loss.held:
            known[:] = loss.held, jumps(x, mask * tiny)
        return np.asarray(known[1])

    return L1(mask, tiny, weights_at, subsets_of(loss))
