"""Columns of text or categories as integer codes, without a Python step per row."""

from typing import Any, NamedTuple

import numpy as np


class Factorised(NamedTuple):
    codes: np.ndarray  # -1 where a value is missing
    levels: list[Any]  # sorted, unless the column's type orders them
    is_declared: bool  # the column's type is categorical


def factorise(series: Any) -> Factorised | None:
    """None for a series of anything but text or categories."""
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return None
    import narwhals  # only frames need it

    column = narwhals.from_native(series.to_series() if hasattr(series, "to_series") else series, series_only=True)
    is_declared = column.dtype in (narwhals.Categorical, narwhals.Enum)
    if column.dtype != narwhals.String and not is_declared:
        return None
    if column.implementation.is_pandas():
        native = column.to_native()
        if is_declared and hasattr(native, "cat"):
            return Factorised(native.cat.codes.to_numpy(), native.cat.categories.tolist(), True)
        codes, found = (native.astype(object) if is_declared else native).factorize()
        if not all(isinstance(level, str) for level in found.tolist()):  # narwhals looks at the first rows only
            return None
        levels, positions = np.unique(np.array(found.tolist(), object), return_inverse=True)
        return Factorised(np.append(positions, -1)[codes], levels.tolist(), is_declared)
    text = column.cast(narwhals.String)
    names = list(getattr(column.dtype, "categories", None) or sorted(text.drop_nulls().unique().to_list()))
    if not names:
        return Factorised(np.full(len(text), -1), [], is_declared)
    numbers = text.fill_null(names[0]).replace_strict(names, list(range(len(names))), return_dtype=narwhals.Int64)
    return Factorised(np.where(text.is_null().to_numpy(), -1, numbers.to_numpy()), names, is_declared)
