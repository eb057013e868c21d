"""The frame that a formula reads, from a CSV, TSV or Parquet file. Where a file is ambiguous, it is refused."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import pandas

from jaxprob.errors import InputError
from jaxprob.extras import require
from jaxprob.files import read_bytes
from jaxprob.formulas.columns import NUMBER
from jaxprob.formulas.expressions import Expression
from jaxprob.formulas.syntax import is_call, parse
from jaxprob.interop.cells import MISSING, Option, extend_cells, find_header, is_number, read_text, to_cells, to_numbers

_HEAD_LINES = 1000
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\W*", re.IGNORECASE)


class Dialect(NamedTuple):
    """None leaves a choice to what the file shows."""

    separator: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8-sig"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_frame(
    path: Path, formula: str, ids: Collection[str], weights: Collection[str], dialect: Dialect, option: Option
) -> Any:
    """The columns that the formula, the ids and the weights use. A text file's index has its line numbers."""
    if is_parquet(path):
        return _read_parquet(path, formula, [*ids, *weights])
    text = read_text(path, dialect.encoding, option)
    separator, skip_rows = dialect.separator, dialect.skip_rows
    if separator is None or len(separator) == 1:
        separator, skip_rows = find_header(text, _named(formula, ())[0], separator, skip_rows)
    cells = to_cells(text, path, separator, skip_rows or 0, option, _HEAD_LINES)
    header = tuple(name for name in cells.columns if name)
    named, undeclared = _named(formula, header)
    used, checked = (
        [name for name in dict.fromkeys([*named, *ids, *weights]) if name in header],
        {*undeclared, *weights},
    )
    for name in used:
        if header.count(name) > 1:
            raise InputError(f"{path} has {header.count(name)} columns named {name!r}.")
    whole, decimal = None, dialect.decimal
    has_commas = separator == ";" or any(cells[name].str.contains("[0-9],[0-9]").any() for name in checked & {*used})
    if len(cells) > _HEAD_LINES // 2 and (decimal == "." or (decimal is None and not has_commas)):
        whole = extend_cells(cells, text, separator, {*used} - checked | {*ids})
    cells, decimal = (
        (to_cells(text, path, separator, skip_rows or 0, option), decimal) if whole is None else (whole, ".")
    )
    _refuse_totals(cells, path)

    texts = {name: cells[name][~cells[name].isin(MISSING)] for name in used if cells[name].dtype != "float64"}
    decimal = decimal or _find_decimal([texts[name] for name in texts if name in checked], separator, option)
    typed = {name: cells[name] for name in used} | {
        name: _to_typed(column, decimal, name in checked, option) for name, column in texts.items()
    }
    # The others stay, empty, for a message to suggest.
    return pandas.DataFrame({name: typed.get(name, False) for name in header}, cells.index, copy=False)


def _named(formula: str, header: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """The names that a formula reads, and those among them that it does not declare to be factors or text."""
    names, undeclared = list(parse(formula).names), set()
    for code in parse(formula, header).codes:
        expression = Expression(code, header)
        names += [*expression.columns, *sorted(expression.names)]
        if not is_call(code, "C", "factor") and not expression.reads_text:
            undeclared.update(expression.columns)
    return names, undeclared


def _read_parquet(path: Path, formula: str, others: Collection[str]) -> Any:
    parquet, arrow = require("pyarrow.parquet"), require("pyarrow")
    if not path.exists():
        read_bytes(path)  # for its message
    try:
        data = parquet.ParquetDataset(path)
        header = tuple(name for name in data.schema.names if not name.startswith("__index_level_"))
        wanted = {*_named(formula, header)[0], *others}
        frame = data.read([name for name in header if name in wanted]).to_pandas(ignore_metadata=True)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    return frame.reindex(columns=header, fill_value=False)


def _refuse_totals(cells: Any, path: Path) -> None:
    """A spreadsheet's last rows may sum the others, and would be fitted as observations."""
    for line, row in cells.tail(3).iterrows():
        for place, cell in enumerate(row.iloc[:2]):
            if _TOTAL.fullmatch(str(cell)) and (cells.iloc[:, place] == cell).sum() == 1:
                raise InputError(f"Line {line} of {path} starts with {cell!r}, so it is no observation. Delete it.")


def _find_decimal(columns: list[Any], separator: str, option: Option) -> str:
    """The mark that some number shows beyond doubt. In 1,234 and 1.234, it could also separate thousands."""
    doubtful = []
    for mark in ".,":
        for column in columns:
            marked = column[column.str.contains(mark, regex=False)]
            marked = marked[is_number(marked, mark)]
            if not marked.str.fullmatch(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}").all():
                return mark
            # Points separate thousands where commas are decimal marks, and there files have semicolons.
            doubtful += [marked] if len(marked) and (mark == "," or separator == ";") else []
    for marked in doubtful:
        raise InputError(
            f"Column {marked.name!r} has {marked.iloc[0]!r} in line {marked.index[0]}, where the mark may be a decimal "
            f"one or separate thousands. Set {option('decimal')} if it is decimal, or save the file without separators."
        )
    return "."


def _to_typed(column: Any, decimal: str, is_checked: bool, option: Option) -> Any:
    """Numbers if all cells are, else text."""
    numbers = to_numbers(column, decimal)
    is_stray = numbers.isna()
    if not is_stray.any() and (is_checked or numbers.nunique() == column.nunique()):  # the ids 1.1 and 1.10 differ
        return numbers
    if not is_checked:
        return column
    levels = column.drop_duplicates()
    if is_stray.mean() <= 0.5 or all(map(NUMBER.fullmatch, levels)):
        line = is_stray.idxmax()
        advice = f" The decimal mark is {decimal!r} (see {option('decimal')}), and thousands separators are not read."
        advice *= bool(re.fullmatch("[-+0-9., ]+[0-9]", column[line]))
        raise InputError(
            f"Column {column.name!r} holds numbers, but {column[line]!r} in line {line}. Correct that cell, or write "
            f"C({column.name}) if the column is a factor.{advice}"
        )
    if len(levels) > max(10, len(column) / 2):  # names, dates, or numbers in a form that is not read
        raise InputError(
            f"Column {column.name!r} has {len(levels):,} different texts in {len(column):,} rows, such as "
            f"{levels.iloc[0]!r}. Make them plain numbers, or write C({column.name}) if the column is a factor."
        )
    spellings: dict[str, str] = {}
    for line, level in levels.items():
        spelling = " ".join(unicodedata.normalize("NFKC", level).casefold().rstrip(".").split())
        if (other := spellings.setdefault(spelling, level)) != level:
            raise InputError(
                f"Column {column.name!r} has both {other!r} and, in line {line}, {level!r}. Spell them alike, or write "
                f"C({column.name}) if they are different levels."
            )
    return column
