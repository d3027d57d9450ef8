"""progress.txt: one tab-separated row for each update. It is never held in memory whole."""

import csv
import io
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from paceline.data.storage import DAMAGED_SUFFIX, reading, replacing, writing

Row = dict[str, float]

COLUMNS = (
    *("Epoch", "TotalEnvInteracts", "AverageEpRet", "StdEpRet", "MaxEpRet", "MinEpRet", "EpLen"),
    *("Episodes", "LossPi", "DeltaLossPi", "LossV", "DeltaLossV"),
    *("AverageVVals", "StdVVals", "MaxVVals", "MinVVals", "ExplainedVar"),
    *("KL", "Entropy", "ClipFrac", "StopIter", "GradNorm", "PolicyLag", "Dropped"),
    *("StepsPerSec", "Time"),
)
_ESSENTIAL = {"Epoch", "TotalEnvInteracts", "Time"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_TEXT_MARK = "'"  # a spreadsheet shows a cell that starts with this as plain text


class Table:
    """One pass over a progress file, which leaves out the lines that cannot be read."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        header: list[str] = []
        with suppress(csv.Error):
            header = next(csv.reader(file, "excel-tab"), [])
        self._has_header = set(header) >= _ESSENTIAL and "\0" not in "".join(header)
        # If the header is damaged, the standard columns are still known by their positions.
        self.columns = list(map(_unescape, header) if self._has_header else COLUMNS)
        self.damaged = bool(header) and not self._has_header

    def cells(self) -> Iterator[list[str]]:
        """Each readable line as text, which is quicker to copy than parsed rows."""
        for line in self._file:
            if not line.endswith("\n") or line.isspace():  # a crash cuts the last line short
                continue
            cells = line[:-1].split("\t")[: None if self._has_header else len(COLUMNS)]
            try:
                list(zip(self.columns, map(float, cells), strict=True))
            except ValueError:  # the line does not have one number for each column
                self.damaged = True
            else:
                yield cells

    def rows(self) -> Iterator[Row]:
        return (_row(self.columns, cells) for cells in self.cells())


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """Open a progress file for reading. A missing file gives an empty table."""
    with reading(path, "progress table"):
        file = open_text(path) if path.exists() else io.StringIO()
    with file:
        yield Table(file)


def open_text(path: Path) -> IO[str]:
    return path.open(encoding="utf-8-sig", errors="replace")


class ProgressLog:
    def __init__(
        self, path: Path, updates: int, warn: Callable[[str], None], trimmed: int = 0
    ) -> None:
        """Continue after update number `updates`, and drop later rows, which the run repeats.

        `trimmed` is the number of early rows that were dropped on purpose.
        """
        self._path, self._warn = path, warn
        kept = self._rewrite(COLUMNS, last_update=updates)
        if kept < updates - trimmed:
            warn(f"{path} has only {kept:,} of the run's {updates:,} rows. Training needs none.")

    def append(self, metrics: Row) -> Row:
        """Write a row, and return it rounded as it will be read back."""
        if metrics.keys() - set(self._columns):
            self._rewrite([*self._columns, *metrics])
        values = (metrics.get(column, math.nan) for column in self._columns)
        cells = [str(value) if isinstance(value, int) else f"{value:.8g}" for value in values]
        with writing(self._path), self._path.open("ab") as file:
            self._last_row_at = file.tell()
            file.write(_line(cells))
        return _row(self._columns, cells)

    def replace_last(self, metrics: Row) -> None:
        """Overwrite the latest update's row."""
        with writing(self._path):
            os.truncate(self._path, self._last_row_at)
        self.append(metrics)

    def trim(self, updates: int) -> None:
        """Drop the rows up to and including update number `updates`."""
        self._rewrite(self._columns, first_update=updates + 1)

    def _rewrite(
        self, columns: Iterable[str], last_update: float = math.inf, first_update: float = -math.inf
    ) -> int:
        """Keep the rows in a range of updates, and add new `columns`. Returns the number kept."""
        path, kept = self._path, 0
        with replacing(path) as file, open_table(path) as table:
            added = [name for name in dict.fromkeys(columns) if name not in table.columns]
            self._columns = table.columns + added
            file.write(_header(self._columns))
            epoch, gaps = table.columns.index("Epoch"), ["nan"] * len(added)
            self._last_row_at = file.tell()
            for cells in table.cells():
                update = float(cells[epoch])
                if first_update <= update <= last_update:
                    file.write(_line(cells + gaps))
                    if update < last_update:
                        self._last_row_at = file.tell()
                    kept += 1
            if table.damaged:
                copy = shutil.copyfile(path, path.with_name(path.name + DAMAGED_SUFFIX))
                self._warn(f"{path} has damaged lines, which are left out. {copy} keeps them.")
        return kept


def _header(columns: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, "excel-tab", lineterminator="\n").writerow(map(_escape, columns))
    return text.getvalue().encode()


def _escape(name: str) -> str:
    """Escape a column's name if it would be read as a formula, two columns or two lines."""
    if name.isprintable() and not name.lstrip().startswith((*_FORMULA_STARTS, _TEXT_MARK)):
        return name
    return _TEXT_MARK + name.encode("unicode_escape").decode()


def _unescape(cell: str) -> str:
    with suppress(UnicodeError):
        if cell.startswith(_TEXT_MARK):
            name = cell[1:].encode().decode("unicode_escape")
            return name if _escape(name) == cell else cell
    return cell


def _line(cells: list[str]) -> bytes:
    return ("\t".join(cells) + "\n").encode()


def _row(columns: list[str], cells: list[str]) -> Row:
    return dict(zip(columns, map(_number, cells), strict=True))


def _number(text: str) -> float:
    if text == "nan":
        return math.nan  # dicts compare equal despite a NaN only if it is the same object
    return int(text) if text.lstrip("-").isdigit() else float(text)
