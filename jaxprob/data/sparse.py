"""Sparse matrices: as rows that can be sliced on the host, and as triplets that compiled code can multiply."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxprob.errors import InputError

MAX_DENSIFIED = 2**27  # elements (1 GiB of float64), for a use that needs the dense matrix
_SIZES_PER_DOUBLING = 4  # of the padded triplets, each of which compiles anew


class SparseRows:
    """A CSR matrix of floats that has a length, and gives rows as an array does."""

    ndim = 2

    def __init__(self, matrix: Any, what: str) -> None:
        from scipy import sparse

        if matrix.ndim != 2 or matrix.dtype.kind not in "fiub":
            raise InputError(f"{what} must be a matrix of real numbers, not sparse {matrix.dtype} {matrix.shape}.")
        self.matrix, self.what = sparse.csr_array(matrix).astype(np.float64, copy=False), what
        self.shape, self.dtype, self.size = self.matrix.shape, self.matrix.dtype, self.matrix.nnz
        self.nbytes = self.matrix.data.nbytes + self.matrix.indices.nbytes

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        """A matrix of positions gives one set of triplets for each of its rows."""
        if np.ndim(rows) == 2:
            return self[np.ravel(rows)].to_triplets(self.dtype, len(rows))
        if isinstance(rows, int | np.integer):
            return self.matrix[[rows]].toarray()[0]
        return (
            self
            if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1)
            else SparseRows(self.matrix[rows], self.what)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_dense("this use"), dtype)

    def to_dense(self, use: str) -> np.ndarray:
        if self.shape[0] * self.shape[1] > MAX_DENSIFIED:
            raise InputError(
                f"{self.what} is a sparse matrix of shape {self.shape}, too large to make dense (the limit is "
                f"{MAX_DENSIFIED:,} elements), as {use} would need. A sparse X stays sparse in products such as X @ w."
            )
        return np.asarray(self.matrix.toarray())

    def to_triplets(self, dtype: Any, count: int | None = None) -> "Triplets":
        """With `count`, the rows are cut into that many equal runs, along a leading axis."""
        matrix, height = self.matrix, len(self) // (count or 1)
        lengths = np.diff(matrix.indptr[::height]) if height else np.zeros(1, int)
        room = int(2 ** (np.ceil(_SIZES_PER_DOUBLING * np.log2(max(lengths.max(), 64))) / _SIZES_PER_DOUBLING)) + 1
        is_real, rows = (
            np.arange(room) < lengths[:, None],
            np.repeat(np.arange(len(self)) % height, np.diff(matrix.indptr)),
        )
        parts = [np.zeros(is_real.shape, kind) for kind in (dtype, np.int32, np.int32)]
        for part, values in zip(parts, (matrix.data, rows, matrix.indices), strict=True):
            part[is_real] = values[: self.size]
        values, rows, columns = (part if count else part[0] for part in parts)
        return Triplets(values, rows, columns, (height, self.shape[1]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Triplets:
    """Padded with zeros."""

    values: Any
    rows: Any
    columns: Any
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def contract(self, axis: int, other: Any) -> Any:
        """The product over one of this matrix's axes and the first of `other`."""
        inner, outer = (self.columns, self.rows) if axis else (self.rows, self.columns)
        terms = self.values.reshape(-1, *[1] * (other.ndim - 1)) * other.at[inner].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, outer, self.shape[1 - axis], mode="promise_in_bounds")

    def to_dense(self) -> Any:
        return jax.numpy.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)
