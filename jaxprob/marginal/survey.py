"""Finding the pattern of the latent Hessian: proposed from names and shapes, read off products, and verified.

Where row i meets one element of a colour, the product with that colour's element numbers, over the product with its
indicator, is that element's number. A product with random numbers shows whether it was only one.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxprob.errors import InputError
from jaxprob.marginal.joint import Joint
from jaxprob.marginal.pattern import Matrix, Pattern

MAX_BORDER = 3000  # elements that are treated densely
MAX_BORDER_VALUES = 2**26
_MOST_COLUMNS = 32  # of one parameter, each of which is a colour
_STRIDES = (3, 7, 25)  # which separate the elements of a chain, or of blocks in one vector
_TINY = 8  # elements; so few need no border
_NOISE, _AGREEMENT = 1e-13, 1e-8


class _Reading(NamedTuple):
    members: np.ndarray
    partner: np.ndarray  # for each row: the member that it meets; NONE; or SEVERAL


NONE, SEVERAL = -1, -2


def decode(slopes: np.ndarray, codes: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
    """`slopes` are along an indicator, times the numbers from 1, and times `codes`. Gives a position in those."""
    plain, numbered, coded = slopes
    at = np.clip(np.nan_to_num(np.rint(numbered / plain)) - 1, 0, len(codes) - 1).astype(int)
    is_one = abs(coded - plain * codes[at]) <= _AGREEMENT * abs(coded) + noise
    return np.where(abs(plain) + abs(coded) <= 4 * noise, NONE, np.where(is_one, at, SEVERAL))


def probes(size: int, members: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The three directions that `decode` reads, where the members have these numbers from 0; and the codes."""
    directions, codes = np.zeros((3, size)), np.random.default_rng(0).uniform(1, 2, numbers.max() + 1)
    directions[:, members] = np.ones(len(members)), numbers + 1, codes[numbers]
    return directions, codes


class Survey:
    """At one point, which must have no zeros to hide a coupling."""

    def __init__(self, joint: Joint, x: np.ndarray, z: np.ndarray) -> None:
        self.joint, self.x, self.z, self.size = joint, x, z, len(z)
        self._terms: dict[bytes, np.ndarray | None] = {}

    def pattern(self, is_dense: bool = False) -> Pattern:
        colours: list[_Reading] = []
        start = 0
        for place, free in zip(self.joint.latents.places, self.joint.latents.free, strict=True):
            for labels in () if is_dense else _colourings(place.leaf.spec.shape, free):
                if (found := self._separate(start, labels)) is not None:
                    colours += found
                    break
            start += len(free)
        if self.size <= _TINY:
            colours += [self._read(np.array([i])) for i in self._outside(colours)]
        while clashes := [
            pair for pair in itertools.combinations(range(len(colours)), 2) if self._clash(colours, *pair)
        ]:
            del colours[min(clashes[0], key=lambda colour: len(colours[colour].members))]
        return self._assemble(colours)

    def agrees(self, pattern: Pattern, matrix: Matrix) -> bool:
        """Whether a matrix that was read on the pattern has the Hessian's product with a random vector."""
        own = np.sqrt(abs(pattern.diagonal(matrix))) + 1e-150
        vector = np.random.default_rng(1).uniform(1, 2, self.size) / own
        sizes = pattern.multiply(Matrix(*map(abs, matrix)), vector)
        return bool((abs(pattern.multiply(matrix, vector) - self._product(vector)) <= _AGREEMENT * sizes).all())

    def _product(self, vector: np.ndarray) -> np.ndarray:
        return self.joint.read(self.x, self.z, vector[None])[2]

    def _read(self, members: np.ndarray) -> _Reading:
        directions, codes = probes(self.size, members, np.arange(len(members)))
        products = np.array([self._product(direction) for direction in directions])
        at = decode(products, codes, _NOISE * np.median(abs(products[0, members])))
        return _Reading(members, np.where(at < 0, at, members[at]))

    def _separate(self, start: int, labels: np.ndarray) -> list[_Reading] | None:
        """One parameter's colours, unless two elements of one of them meet."""
        found = []
        for label in np.flatnonzero(np.bincount(labels) > 1):
            found.append(reading := self._read(start + np.flatnonzero(labels == label)))
            if not np.isin(reading.partner[reading.members] - reading.members, 0).all():
                return None
        pairs = itertools.combinations(found, 2)
        return found if all(_knows(a, b) or _knows(b, a) for a, b in pairs) else None

    def _outside(self, colours: list[_Reading]) -> np.ndarray:
        is_outside = np.ones(self.size, bool)
        for colour in colours:
            is_outside[colour.members] = False
        return np.flatnonzero(is_outside)

    def _clash(self, colours: list[_Reading], i: int, j: int) -> bool:
        a, b = colours[i], colours[j]
        return not (_knows(a, b) or _knows(b, a)) and (self._by_term(a) is None or self._by_term(b) is None)

    def _by_term(self, colour: _Reading) -> np.ndarray | None:
        """The member that each term depends on; None if some term depends on several."""
        members, key = colour.members, colour.members[:1].tobytes()
        if key not in self._terms:
            directions, codes = probes(self.size, members, np.arange(len(members)))
            slopes = self.joint.term_slopes(self.x, self.z, directions)
            at = np.array(SEVERAL) if slopes is None else decode(slopes, codes)
            self._terms[key] = None if (at == SEVERAL).any() else np.where(at < 0, at, members[at])
        return self._terms[key]

    def _assemble(self, colours: list[_Reading]) -> Pattern:
        size, border = self.size, self._outside(colours)
        if len(border) > MAX_BORDER or len(border) * size > MAX_BORDER_VALUES:
            raise InputError(
                f"{len(border):,} of the {size:,} integrated elements are coupled with no structure that could be "
                f"found (independent, nested or crossed groups, or a chain), and the limit for a dense Hessian is "
                f"{min(MAX_BORDER, MAX_BORDER_VALUES // size):,}. Index effects by group, as in u[group], rather than "
                "multiply them by dummies; or use jp.sample, or cross_validate."
            )
        labels, count = np.empty(size, int), len(colours) + len(border)
        labels[border] = len(colours) + np.arange(len(border))
        crossed: list[tuple[int, int]] = []
        entries, offset = [np.zeros((3, 0), int)], count * size  # entries are (row, column, source)
        for i, colour in enumerate(colours):
            labels[colour.members] = i
            entries.append(np.array([colour.members, colour.members, i * size + colour.members]))
        for (i, a), (j, b) in itertools.combinations(enumerate(colours), 2):
            if _knows(a, b) or _knows(b, a):
                number, reading, rows = (i, a, b.members) if _knows(a, b) else (j, b, a.members)
                rows = rows[reading.partner[rows] >= 0]
                entries.append(np.array([rows, reading.partner[rows], number * size + rows]))
            else:
                ends = np.array([self._by_term(a), self._by_term(b)])
                terms = np.flatnonzero((ends >= 0).all(axis=0))
                entries.append(np.vstack([ends[:, terms], offset + terms]))
                crossed, offset = [*crossed, (i, j)], offset + ends.shape[1]
        rows, columns, sources = np.hstack(entries)
        is_edge, targets = rows != columns, rows.copy()
        keys, at = np.unique(rows[is_edge] * size + columns[is_edge], return_inverse=True)
        targets[is_edge] = size + at
        return Pattern(labels, border, np.array(crossed, int), keys // size, keys % size, sources, targets)


def _knows(colour: _Reading, other: _Reading) -> bool:
    """Whether each member of `other` meets at most one of `colour`."""
    return bool((colour.partner[other.members] != SEVERAL).all())


def _colourings(shape: tuple[int, ...], free: np.ndarray) -> Iterator[np.ndarray]:
    """Colours for a parameter's free elements: one axis runs over groups, or neighbours differ."""
    numbers = np.arange(int(np.prod(shape))).reshape(shape)
    for axis in np.argsort(shape, kind="stable")[::-1]:
        if numbers.size <= _MOST_COLUMNS * shape[axis]:
            columns = np.arange(numbers.size // shape[axis]).reshape(*shape[:axis], 1, *shape[axis + 1 :])
            yield np.broadcast_to(columns, shape).ravel()[free]
    yield from (free % stride for stride in _STRIDES if len(free) > 4 * stride)
