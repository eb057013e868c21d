"""A design matrix from the values of its variables, dense or sparse."""

import functools
import itertools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxprob.data.memory import require_room
from jaxprob.errors import InputError
from jaxprob.formulas.syntax import label
from jaxprob.formulas.variables import Codes, Numbers, Variable

_WIDEST_DENSE, _FULLEST_SPARSE = 200, 0.25
_MOST_COLUMNS = 10**7
_BLOCK_ELEMENTS = 2**17  # filled at a time, so that they stay in cache


class Block(NamedTuple):
    """The columns of one variable: `matrix` itself, or for a factor its rows at `codes`."""

    matrix: Any
    codes: np.ndarray | None
    names: list[str]


Product = Sequence[Block]


def to_block(variable: Variable, value: Codes | Numbers, is_reduced: bool) -> Block:
    if isinstance(value, Numbers):
        return Block(value.values[:, int(is_reduced) :], None, value.names[int(is_reduced) :])
    levels, contrasts = list(variable.levels or ()), value.contrasts
    if is_reduced and len(levels) == 1:
        return Block(sparse.csr_matrix((1, 0)), value.values, [])
    try:
        matrix = sparse.csr_matrix(contrasts.get_coding_matrix(levels, is_reduced, sparse=True), dtype=float)
        fields = contrasts.get_coding_column_names(levels, is_reduced)
        if matrix.shape[0] != len(levels):
            raise ValueError(f"they have {matrix.shape[0]} rows.")
    except ValueError as error:
        raise InputError(f"The contrasts in {variable.code} do not suit its {len(levels)} levels: {error}") from None
    form = contrasts.get_factor_format(levels, is_reduced)
    return Block(matrix, value.values, [form.format(name=label(variable.code), field=field) for field in fields])


def column_names(products: Sequence[Product]) -> list[str]:
    """In a product, the first variable's columns run fastest."""
    if (width := sum(map(_width, products))) > _MOST_COLUMNS:
        raise InputError(f"The formula has {width:,} columns, and the limit is {_MOST_COLUMNS:,}. Cross fewer levels.")
    return [
        ":".join(reversed(names)) or "Intercept"
        for product in products
        for names in itertools.product(*(block.names for block in reversed(product)))
    ]


def is_mostly_zeros(products: Sequence[Product]) -> bool:
    """Whether factors make the matrix wide and mostly zeros, judged by their levels and not by any rows."""

    def filled(block: Block) -> float:
        return len(block.names) if block.codes is None else block.matrix.nnz / block.matrix.shape[0]

    width = sum(map(_width, products))
    return width > _WIDEST_DENSE and sum(prod(map(filled, product)) for product in products) < _FULLEST_SPARSE * width


def fill_dense(products: Sequence[Product], rows: int) -> np.ndarray:
    ends = np.cumsum([0, *map(_width, products)])
    require_room(rows * ends[-1], f"A design matrix of {rows:,} x {ends[-1]:,}", "Fit it from Parquet, which streams.")
    tables = [[(b.matrix if b.codes is None else b.matrix.toarray(), b.codes) for b in p] for p in products]
    matrix, step = np.empty((rows, ends[-1])), max(256, _BLOCK_ELEMENTS // max(ends[-1], 1))
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        for product, first, last in zip(tables, ends[:-1], ends[1:], strict=True):
            parts = [values[part] if codes is None else values.take(codes[part], axis=0) for values, codes in product]
            matrix[part, first:last] = functools.reduce(_cross_dense, parts) if parts else 1.0
    return matrix


def fill_sparse(products: Sequence[Product], rows: int) -> Any:
    def expand(block: Block) -> Any:
        return sparse.csr_matrix(block.matrix, dtype=float) if block.codes is None else block.matrix[block.codes]

    parts = [
        functools.reduce(_cross_sparse, map(expand, product)) if product else sparse.csr_matrix(np.ones((rows, 1)))
        for product in products
    ]
    return sparse.hstack(parts, format="csr").sorted_indices()


def _width(product: Product) -> int:
    return prod(len(block.names) for block in product)


def _cross_dense(fast: np.ndarray, slow: np.ndarray) -> np.ndarray:
    return np.asarray(np.multiply(slow[:, :, None], fast[:, None, :], dtype=float).reshape(len(fast), -1))


def _cross_sparse(fast: Any, slow: Any) -> Any:
    """Each row's Kronecker product."""
    paired = fast[np.repeat(np.arange(slow.shape[0]), np.diff(slow.indptr))]  # a row for each element of `slow`
    counts = np.diff(paired.indptr)
    values = np.repeat(slow.data, counts) * paired.data
    columns = np.repeat(slow.indices.astype(np.int64), counts) * fast.shape[1] + paired.indices
    shape = slow.shape[0], slow.shape[1] * fast.shape[1]
    return sparse.csr_matrix((values, columns, paired.indptr[slow.indptr]), shape=shape)
