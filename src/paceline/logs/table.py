"""A table's columns as checked arrays. Queries name columns by position, never by users' text."""

import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.errors import FileError, OptionError, did_you_mean
from paceline.logs.memory import check_room
from paceline.logs.table_files import expected_rows, holds_other_rows, is_csv, open_relation

_SAMPLE_ROWS, _MOST_TITLE_ROWS = 500, 100
_LARGEST = float(np.finfo(np.float32).max)
_ROW_BYTES, _CELL_BYTES = 64, 8  # what a row takes at the least, and each of its values
# A number as people write it for other people, such as 1,5 or 1 200 or $3.20 or 12%.
_WRITTEN_NUMBER = re.compile(r"[-+\u2212(]?[$€£]? ?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[-%$€£)]?")
_NUMBER_WORDS = ("true", "false", "nan", "inf", "-inf")


class Column(NamedTuple):
    name: str
    sql: str
    type: Any  # DuckDB's

    @property
    def text(self) -> str:
        """SQL for the value as text, without spaces around it. It is NULL if nothing is left."""
        text = f"{self.sql} ->> '$'" if str(self.type) == "JSON" else f"{self.sql}::VARCHAR"
        return f"nullif(nfc_normalize(trim({text})), '')"

    @property
    def number(self) -> str:
        """SQL for the value as a number. It is NULL if the value is not one."""
        if str(self.type) not in ("VARCHAR", "JSON") and self.type.id != "enum":
            return f"try_cast({self.sql} AS DOUBLE)"
        return (
            f"coalesce(try_cast({self.sql} AS DOUBLE), "
            f"try_cast(replace({self.text}, '\u2212', '-') AS DOUBLE), "  # a typographic minus
            f"CASE lower({self.text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END)"
        )


class Field(NamedTuple):
    """What one name stands for: a column, or each element of a column of lists."""

    name: str
    columns: list[Column]
    is_list: bool = False


class Table:
    """First `find` the columns, then `load` them in one pass, and then take their values."""

    def __init__(self, connection: Any, source: Any, name: str, wanted: Sequence[str]) -> None:
        """`wanted` has the names that will be asked for, which tell the header from a title."""
        self.name, self._connection, self._is_file = name, connection, isinstance(source, Path)
        self._expected_rows = expected_rows(connection, source)
        self._check_room(len(wanted))
        relation = open_relation(connection, source)
        relation.create_view("source")
        places = [f"c{place}" for place in range(len(relation.columns))]
        rows = f"SELECT *, row_number() OVER () AS row FROM source AS s({', '.join(places)})"
        connection.execute(f"CREATE TABLE sample AS {rows} LIMIT {_SAMPLE_ROWS}")
        names, self._header_row = relation.columns, 0
        if is_csv(source):
            self._header_row, names = self._find_header(wanted)
        columns = list(map(Column, names, places, relation.types))
        self._columns = [column for column in columns if column.name]
        cells = (column.text if is_csv(source) else column.sql for column in columns)
        is_filled = " OR ".join(f"{cell} IS NOT NULL" for cell in cells)
        self._filter = f"WHERE row > {self._header_row} AND ({is_filled})"
        self._rows = f"({rows}) {self._filter}"
        # Each of these is SQL that is true for a faulty row, with what is wrong with that row.
        self._faults: dict[str, str] = {}
        last = max((place for place, name in enumerate(names) if name), default=0)
        if is_csv(source):
            self._faults[holds_other_rows(places, last)] = (
                'a quote (") at the start of a value is not closed, so the value takes in the rows '
                "below it. Close the quote, or remove it"
            )
        for column in columns[last + 1 :]:
            self._faults[f"{column.text} IS NOT NULL"] = (
                "it has more values than the header has names. If numbers have commas in them, "
                "write them with a decimal point and nothing else; and put quotes around text "
                "that has a separator in it"
            )
        self._loaded: dict[str, str] = {}  # for the SQL of each loaded value, its column's name
        self._arrays: dict[str, NDArray[Any]] = {}  # the loaded numbers, and "row"

    def has(self, name: str, *, exactly: bool = False) -> bool:
        """Whether `find` would find something. `exactly` leaves out names that only begin so."""
        names = [_plain(column.name) for column in self._columns]
        return _plain(name) in names if exactly else bool(_matches(name, names))

    def describe_columns(self) -> str:
        names = [column.name for column in self._columns]
        if len(names) == 1 and self._header_row:  # such a quote hides the separator from DuckDB
            return f"Its only column is {names[0]!r}. Is there a quote that is never closed?"
        return f"Its columns are {names[:30]}{' and more' if names[30:] else ''}."

    def find(self, name: str) -> list[Field]:
        """The column of this name, in any letter case, or else all that begin with `name_`. A
        column of objects stands for their members."""
        names = [column.name for column in self._columns]
        found = [self._columns[place] for place in _matches(name, names)]
        if not found:
            raise OptionError(
                f"There is no column {name!r} in {self.name}.{did_you_mean(name, names)} "
                + self.describe_columns()
            )
        if _plain(found[0].name) != _plain(name):
            return [field for column in found for field in self._fields(column)]
        if len(found) > 1:
            raise FileError(f"There are {len(found)} columns {name!r} in {self.name}. Rename one.")
        return self._fields(found[0]._replace(name=name))

    def text_columns(self, columns: Sequence[Column]) -> list[Column]:
        """The columns whose first values are mostly words, and not numbers however written."""
        rows = self._sample(", ".join(column.text for column in columns)) if columns else []
        pairs = zip(columns, zip(*rows, strict=True), strict=False)
        return [column for column, cells in pairs if _are_words(list(filter(None, cells)))]

    def load(self, numbers: Sequence[Column], texts: Sequence[Column]) -> int:
        """Read these columns, and return the number of rows."""
        values = dict.fromkeys([c.number for c in numbers] + [c.text for c in texts])
        self._check_room(len(values))
        self._loaded = {sql: f"v{place}" for place, sql in enumerate(values)}
        selected = [f"{sql} AS {alias}" for sql, alias in self._loaded.items()]
        cases = [f"WHEN {fault} THEN {place}" for place, fault in enumerate(self._faults)]
        selected.append(f"CASE {' '.join(cases)} END AS fault" if cases else "NULL AS fault")
        self._query(f"CREATE TABLE loaded AS SELECT row, {', '.join(selected)} FROM {self._rows}")
        aliases = dict.fromkeys(self._loaded[column.number] for column in numbers)
        filled = (f"coalesce({alias}, 'nan') AS {alias}" for alias in aliases)
        self._arrays = self._query(f"SELECT row, {', '.join(filled)} FROM loaded").fetchnumpy()
        if not len(self._arrays["row"]):
            raise FileError(f"There are no rows in {self.name}.")
        faulty = "SELECT rowid, fault FROM loaded WHERE fault IS NOT NULL LIMIT 1"
        for row, fault in self._query(faulty).fetchall():
            raise FileError(f"{self.place(row)}: {list(self._faults.values())[fault]}.")
        return len(self._arrays["row"])

    def numbers(self, column: Column, needed: Any = True) -> NDArray[np.float64]:
        """A column's numbers. Rows that `needed` does not flag may have nan."""
        values = self._arrays[self._loaded[column.number]]
        for row in np.flatnonzero(~(np.abs(values) <= _LARGEST) & needed)[:1]:
            raise self.not_a_number(row, column)
        return values

    def is_given(self, column: Column) -> NDArray[np.bool_]:
        """For each row, whether a column that was loaded as text has a value other than nan."""
        sql = f"SELECT coalesce(lower({self._loaded[column.text]}) != 'nan', false) AS given"
        return np.asarray(self._query(f"{sql} FROM loaded").fetchnumpy()["given"])

    def labels(self, column: Column) -> tuple[list[str], NDArray[np.int64]]:
        """A text column's distinct values, sorted, and each row's index among them."""
        firsts, value = self.first_rows([column]), self._loaded[column.text]
        labels = self._query(f"SELECT {value}, first FROM groups ORDER BY {value}").fetchall()
        indices = np.zeros(len(firsts), np.int64)
        indices[[first for _, first in labels]] = range(len(labels))
        return [text for text, _ in labels], indices[firsts]

    def first_rows(self, columns: Sequence[Column]) -> NDArray[np.int64]:
        """For each row, the index of the first row that has the same text in these columns."""
        aliases = [self._loaded[column.text] for column in columns]
        for column, alias in zip(columns, aliases, strict=True):
            missing = self._query(f"SELECT rowid FROM loaded WHERE {alias} IS NULL LIMIT 1")
            for (row,) in missing.fetchall():
                raise self._error(row, column, "is missing")
        keys = ", ".join(dict.fromkeys(aliases))
        self._query(
            f"CREATE OR REPLACE TABLE groups AS SELECT {keys}, min(rowid) AS first FROM loaded "
            f"GROUP BY {keys}"
        )
        joined = self._query(
            f"SELECT loaded.rowid AS row, first FROM loaded JOIN groups USING ({keys})"
        ).fetchnumpy()
        firsts = np.empty(len(joined["row"]), np.int64)
        firsts[joined["row"]] = joined["first"]
        return firsts

    def check(self, good: NDArray[np.bool_], column: Column, problem: str) -> None:
        """Raise a FileError about the first row that is not `good`, if there is one."""
        if not good.all():
            raise self._error(int(good.argmin()), column, problem)

    def not_a_number(self, row: int, column: Column) -> FileError:
        text = self._text_at(row, column) or ""
        problem = (
            "is not a plain, finite number. Correct it, or leave the row out. If the column is an "
            "observation or action that holds categories, name it in `categories`"
        )
        if is_written_number(text) and "," in text:
            problem = (
                "has a comma, which may be a decimal comma or separate thousands. Save the table "
                "with decimal points, and without separators of thousands"
            )
        return self._error(row, column, problem)

    def place(self, row: int) -> str:
        """Where a loaded row came from, in words."""
        number = self._source_row(row) - self._header_row
        if not self._is_file:
            return f"In {self.name}, row {number - 1} (counting from 0)"
        counting = "below the header" if self._header_row else "counting from 1"
        return f"In {self.name}, row {number} ({counting})"

    def _error(self, row: int, column: Column, problem: str) -> FileError:
        text = self._text_at(row, column)
        fault = f"{reprlib.repr(text)} {problem}"
        if text is None:
            fault = "the value is missing. Fill it in, or leave the row or the column out"
        return FileError(f"{self.place(row)}, column {column.name!r}: {fault}.")

    def _text_at(self, row: int, column: Column) -> str | None:
        sql = f"SELECT {column.text} FROM {self._rows} AND row = {self._source_row(row)} LIMIT 1"
        text: str | None = self._query(sql).fetchone()[0]
        return text

    def _source_row(self, row: int) -> int:
        return int(self._arrays["row"][row])

    def _find_header(self, wanted: Sequence[str]) -> tuple[int, list[str]]:
        """The first row that has the most of the wanted names: its number, and all its names."""
        rows = self._query(f"SELECT * EXCLUDE (row) FROM sample LIMIT {_MOST_TITLE_ROWS}")
        lines = [[(cell or "").strip() for cell in row] for row in rows.fetchall()]
        if not lines:
            raise FileError(f"There are no rows in {self.name}.")
        names = set(map(_plain, wanted))
        header = max(lines, key=lambda line: len(names & _names_in(line)))
        return lines.index(header) + 1, header

    def _fields(self, column: Column) -> list[Field]:
        if column.type.id == "struct":
            members = [
                Column(name, f"struct_extract_at({column.sql}, {place})", kind)
                for place, (name, kind) in enumerate(column.type.children, 1)
            ]
            return [field for member in members for field in self._fields(member)]
        if column.type.id not in ("list", "array"):
            return [Field(column.name, [column])]
        length = next((n for (n,) in self._sample(f"len({column.sql})") if n), 1)
        self._faults[f"len({column.sql}) != {length}"] = (
            f"the list in column {column.name!r} does not have {length} values, as the first does"
        )
        kind = column.type.children[0][1]
        elements = [
            Column(f"{column.name}_{i}", f"{column.sql}[{i + 1}]", kind) for i in range(length)
        ]
        return [Field(column.name, elements, is_list=True)]

    def _check_room(self, columns: int) -> None:
        check_room(self.name, self._expected_rows, _ROW_BYTES + _CELL_BYTES * columns)

    def _sample(self, values: str) -> list[tuple[Any, ...]]:
        return list(self._query(f"SELECT {values} FROM sample {self._filter}").fetchall())

    def _query(self, sql: str) -> Any:
        return self._connection.execute(sql)


def is_written_number(text: str) -> bool:
    return bool(_WRITTEN_NUMBER.fullmatch(text))


def _are_words(cells: Sequence[str]) -> bool:
    numbers = (is_written_number(cell) or cell.lower() in _NUMBER_WORDS for cell in cells)
    return 2 * sum(numbers) < len(cells)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _names_in(header: Sequence[str]) -> set[str]:
    """Every name that would match some of this header's, in the form of `_plain`."""
    cells = (_plain(cell).split("_") for cell in header)
    return {"_".join(words[: count + 1]) for words in cells for count in range(len(words))}


def _matches(name: str, names: Sequence[str]) -> list[int]:
    """The places of the names that match best: exactly, in another letter case, or as a prefix."""
    return (
        [place for place, other in enumerate(names) if other == name]
        or [place for place, other in enumerate(names) if _plain(other) == _plain(name)]
        or [
            place
            for place, other in enumerate(names)
            if _plain(other).startswith(f"{_plain(name)}_")
        ]
    )
