"""A delimited text file as cells of text, and columns of them as numbers. No column's type is guessed here."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from jaxprob.errors import InputError
from jaxprob.files import read_bytes

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL"]  # not pandas's list, in which "None" is missing
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_TRUTH_VALUES = {"true": 1, "false": 0}

Option = Callable[[str], str]  # what the user calls an option: "data.skip_rows" or "--skip-rows"


def read_text(path: Path, encoding: str, option: Option) -> str:
    try:
        return read_bytes(path).decode(encoding)
    except (UnicodeError, LookupError) as error:
        advice = f'Save it as CSV in UTF-8, or set {option("encoding")}, such as "cp1252" or "utf-16".'
        raise InputError(f"{path} is not {encoding.removesuffix('-sig')} text ({error}). {advice}") from None


def find_header(text: str, names: Collection[str], separator: str | None, skip_rows: int | None) -> tuple[str, int]:
    """The separator, and the number of lines above the header: those with which a line has most of these names."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    def merit(choice: tuple[str, int]) -> tuple[int, int]:
        cells = [plain(cell) for cell in next(csv.reader([lines[choice[1]]], delimiter=choice[0]), [])]
        return len(wanted.intersection(cells)), sum(map(bool, cells))

    wanted, count = set(map(plain, names)), _MOST_TITLE_LINES if skip_rows is None else skip_rows + 1
    lines = [line[0][:100_000] for line in itertools.islice(_lines(text), count)]
    numbers = range(len(lines))[skip_rows or 0 :]
    choices = [(mark, number) for number in numbers for mark in separator or _SEPARATORS]
    return max(choices, key=merit, default=(separator or ",", skip_rows or 0))


def to_cells(text: str, path: Path, separator: str, skip_rows: int, option: Option, most: int | None = None) -> Any:
    """The cells below the header, stripped, of `most` lines. The index has line numbers, and no row is blank."""
    if len(separator) != 1:
        raise InputError(f'{option("separator")} must be one character, such as ";" or "\\t", not {separator!r}.')
    lines = itertools.islice(enumerate(_lines(text)), skip_rows, None)
    above = next((number for number, line in lines if line[0].strip()), skip_rows)
    try:
        cells = _parse(text, separator, above, dtype=str, nrows=most)
    except ValueError as error:
        advice = f"Set {option('skip_rows')} for lines above the header, and {option('separator')} if it is not"
        raise InputError(f"{path} is not a table ({str(error).strip()}). {advice} {separator!r}.") from None
    if len(cells) < 2:
        raise InputError(f"{path} has no rows below its header.")
    return cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis=1)


def extend_cells(head: Any, text: str, separator: str, exact: Collection[str]) -> Any:
    """All rows, given the first. Where those hold numbers the parser makes floats, which is many times faster.

    The `exact` columns stay text. Returns None if a later cell is no number.
    """
    numeric = [
        i
        for i, (name, cells) in enumerate(head.items())
        if name not in exact and (is_number(cells, ".") | cells.isin(MISSING)).all()
    ]
    types = {i: float if i in numeric else str for i in range(head.shape[1])}
    try:
        cells = _parse(text, separator, head.index[0] - 1, dtype=types, na_values=dict.fromkeys(numeric, MISSING))
        return cells.set_axis(head.columns, axis=1)
    except ValueError:
        return None


def _lines(text: str) -> Iterator[re.Match[str]]:
    return re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def _parse(text: str, separator: str, above: int, **options: Any) -> Any:
    """The lines above are passed as empty ones, so that a quote in a title is harmless and errors count them."""
    start = next((line.start() for line in itertools.islice(_lines(text), above, None)), len(text))
    stream = io.BytesIO(b"\n" * above + text[start:].encode())
    options |= {"keep_default_na": False, "skipinitialspace": True, "skip_blank_lines": False}
    cells = pandas.read_csv(stream, sep=separator, header=None, skiprows=above, **options)
    cells.index += above + 1
    for name in cells.columns[cells.dtypes != "float64"]:
        cells[name] = cells[name].fillna("").str.strip()
    is_filled = np.logical_or.reduce([c.notna() if c.dtype == "float64" else c != "" for _, c in cells.items()])
    return cells if is_filled.all() else cells[is_filled]


def is_number(column: Any, decimal: str) -> Any:
    """The other mark is no part of a number, so that 1.234 beside 5,6 is refused rather than guessed at."""
    mark = re.escape(decimal)
    return column.str.fullmatch(rf"[-+]?(?:[0-9]+{mark}?[0-9]*|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?")


def to_numbers(column: Any, decimal: str) -> Any:
    """Numbers, with NaN for every cell that is not one. Integers if all cells are, or all are true or false."""
    if not (is_valid := is_number(column, decimal)).any():
        numbers = column.str.lower().map(_TRUTH_VALUES)
        return numbers if numbers.notna().all() else pandas.Series(np.nan, column.index, name=column.name)
    text = column.where(is_valid)
    numbers = (text if decimal == "." else text.str.replace(",", ".")).astype(float)
    is_whole = (numbers % 1 == 0).all() and column.str.fullmatch("[-+]?[0-9]{1,18}").all()
    return (numbers if abs(numbers).max() < 2**53 else text).astype(np.int64) if is_whole else numbers
