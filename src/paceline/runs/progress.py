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
_TEXT_MARK = "'"  # as in spreadsheets


class Table:
    """One pass over a progress file, which leaves out the lines that cannot be read."""

    def __init__(self, file: IO[str]) -> None:
        self._file, header = file, list[str]()
        with suppress(csv.Error):
            header = next(csv.reader(file, "excel-tab"), [])
        self._named = set(header) >= _ESSENTIAL and not any("\0" in cell for cell in header)
        # Without a header, the standard columns are still known by their places.
        self.columns = list(map(_unescape, header) if self._named else COLUMNS)
        self.damaged = bool(header) and not self._named

    def cells(self) -> Iterator[list[str]]:
        for line in self._file:
            if not line.endswith("\n") or line.isspace():  # a crash cuts the last line short
                continue
            cells = line[:-1].split("\t")[: None if self._named else len(COLUMNS)]
            if len(cells) == len(self.columns) and _are_numbers(cells):
                yield cells
            else:
                self.damaged = True

    def rows(self) -> Iterator[Row]:
        return (_row(self.columns, cells) for cells in self.cells())


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """A run that has no progress file yet has no rows."""
    with reading(path, "progress table"):
        file = open_text(path) if path.exists() else io.StringIO()
    with file:
        yield Table(file)


def open_text(path: Path) -> IO[str]:
    return path.open(encoding="utf-8-sig", errors="replace")


class ProgressLog:
    """The writer of a progress file."""

    def __init__(
        self, path: Path, updates: int, warn: Callable[[str], None], trimmed: int = 0
    ) -> None:
        """Carry on after the first `updates` rows. Later ones are about to be made again."""
        self._path, self._warn = path, warn
        if (kept := self._rewrite(COLUMNS, updates)) < updates - trimmed:
            warn(f"{path} has only {kept:,} of the run's {updates:,} rows. Training needs none.")

    def append(self, metrics: Row) -> Row:
        """Returns the row just as it will be read back."""
        if metrics.keys() - set(self._columns):
            self._rewrite([*self._columns, *metrics])
        cells = _cells(self._columns, metrics)
        with writing(self._path), self._path.open("ab") as file:
            self._last_row_at = file.tell()
            file.write(_line(cells))
        return _row(self._columns, cells)

    def replace_last(self, metrics: Row) -> None:
        """In place of the latest update's row."""
        with writing(self._path):
            os.truncate(self._path, self._last_row_at)
        self.append(metrics)

    def trim(self, updates: int) -> None:
        """Drop the rows of the first so many `updates`."""
        self._rewrite(self._columns, first_update=updates + 1)

    def _rewrite(
        self, columns: Iterable[str], last_update: float = math.inf, first_update: float = -math.inf
    ) -> int:
        """Add any of `columns` that are new. Returns the number of rows kept."""
        path, kept = self._path, 0
        with replacing(path) as file, open_table(path) as table:
            added = [name for name in dict.fromkeys(columns) if name not in table.columns]
            self._columns = table.columns + added
            file.write(_header(self._columns))
            epoch, gaps = table.columns.index("Epoch"), ["nan"] * len(added)
            self._last_row_at = file.tell()
            for cells in table.cells():
                if first_update <= (update := float(cells[epoch])) <= last_update:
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
    """A cell that no reader takes for a formula, two columns or two lines."""
    if name.isprintable() and not name.lstrip().startswith((*_FORMULA_STARTS, _TEXT_MARK)):
        return name
    return _TEXT_MARK + name.encode("unicode_escape").decode()


def _unescape(cell: str) -> str:
    with suppress(UnicodeError):
        if cell.startswith(_TEXT_MARK):
            name = cell[1:].encode().decode("unicode_escape")
            return name if _escape(name) == cell else cell
    return cell


def _cells(columns: list[str], metrics: Row) -> list[str]:
    values = (metrics.get(column, math.nan) for column in columns)
    return [str(value) if isinstance(value, int) else f"{value:.8g}" for value in values]


def _line(cells: list[str]) -> bytes:
    return ("\t".join(cells) + "\n").encode()


def _are_numbers(cells: list[str]) -> bool:
    try:
        list(map(float, cells))
    except ValueError:
        return False
    return True


def _row(columns: list[str], cells: list[str]) -> Row:
    return dict(zip(columns, map(_number, cells), strict=True))


def _number(text: str) -> float:
    if text == "nan":
        return math.nan  # the one object, so that equal rows compare equal
    return int(text) if text.lstrip("-").isdigit() else float(text)
