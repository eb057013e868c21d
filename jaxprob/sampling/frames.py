"""Affine changes of coordinates that make a posterior look like a standard normal. They run on NumPy and on JAX."""

from typing import Any, NamedTuple

import numpy as np


class LowRank(NamedTuple):
    """The matrix diag(scale) B, where B multiplies each of a few orthonormal `vectors` by its gain."""

    scale: Any
    vectors: Any  # as columns
    gains: Any

    def bend(self, y: Any, power: int = 1) -> Any:
        """B to this power, times `y`."""
        return y + ((y @ self.vectors) * (self.gains**power - 1)) @ self.vectors.T


class Frame(NamedTuple):
    """The map z = centre + root y; or the Gaussian that it makes of a standard normal y."""

    centre: Any
    root: Any  # a matrix, a vector that stands for a diagonal one, or a LowRank

    def stretch(self, y: Any) -> Any:
        if isinstance(self.root, LowRank):
            return self.root.scale * self.root.bend(y)
        return y * self.root if self.root.ndim == 1 else y @ self.root.T

    def locate(self, y: Any) -> Any:
        return self.centre + self.stretch(y)

    def pull(self, gradient: Any) -> Any:
        """A gradient in z as one in y."""
        if isinstance(self.root, LowRank):
            return self.root.bend(self.root.scale * gradient)
        return gradient * self.root if self.root.ndim == 1 else gradient @ self.root

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation of each coordinate, for a root that is an array."""
        return np.asarray(abs(self.root) if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1))
