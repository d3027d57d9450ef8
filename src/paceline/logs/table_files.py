"""Opening a file or a DataFrame with DuckDB, which works out its separators, quotes and types."""

import glob
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import FileError, OptionError, require
from paceline.runtime.machine import usable_memory

_SETTINGS = {
    # Without its extensions, DuckDB cannot reach the network.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or a query could name a variable of this program
    "temp_directory": "",  # or it would spill a large log into the working folder
    "disabled_optimizers": "common_subexpressions,expression_rewriter",  # slow on wide tables
}
_PARQUET, _JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_CSV = {
    "header": False,  # a title may stand above it
    "all_varchar": True,  # so that a faulty value can be named, wherever it is
    "null_padding": True,  # or one short row would hide the separator
    "parallel": False,  # which padding needs, where text has line breaks in it
    "strict_mode": False,  # allows two kinds of line end in one file
    "quotechar": '"',  # even if the first rows have no quotes
    "escapechar": '"',
    "comment": "",  # a row may begin with #
}
_SAMPLE_BYTES = 1 << 20


@contextmanager
def database(name: str) -> Iterator[Any]:
    """A connection to a new, private database. Its errors become FileErrors about `name`."""
    require("duckdb", "logs", "Reading a table")
    import duckdb

    settings: dict[str, Any] = _SETTINGS | {"memory_limit": f"{usable_memory() // 2}B"}
    try:
        with closing(duckdb.connect(config=settings)) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
    except (duckdb.OutOfMemoryException, MemoryError):
        raise OptionError(f"There is no room in memory for {name}. Give fewer rows.") from None
    except (duckdb.Error, OSError, zlib.error, UnicodeError) as error:
        # DuckDB's first paragraph says what is wrong. The rest suggests options of its own.
        cause = " ".join(str(error).split("\n\n")[0].split("Possible ")[0].split())
        raise FileError(
            f"Cannot read {name}, which should be a table in CSV (UTF-8), Parquet or JSON Lines: "
            f"{cause[:500]}"
        ) from None


def is_table_file(path: Path) -> bool:
    """Whether a file's name says that it is a table."""
    return _suffix(path) in (".csv", ".tsv", *_PARQUET, *_JSON)


def is_csv(source: object) -> bool:
    return isinstance(source, Path) and _suffix(source) not in (*_PARQUET, *_JSON)


def open_relation(connection: Any, source: Any) -> Any:
    """A lazy DuckDB relation. A CSV file's rows are all text, and its header is one of them."""
    if not isinstance(source, Path):
        connection.register("given", _flat(source) if isinstance(source, Mapping) else source)
        return connection.table("given")
    path = glob.escape(str(source.absolute()))
    if _suffix(source) in _PARQUET:
        return connection.read_parquet(path, hive_partitioning=False)
    options = {"compression": "gzip" if _is_gzip(source) else "none", "hive_partitioning": False}
    if _suffix(source) in _JSON:
        # From a sample, it would take a column for whole numbers, and round the later ones.
        return connection.read_json(path, sample_size=-1, **options)
    columns = len(connection.read_csv(path, **options, **_CSV).columns)
    # DuckDB drops values beyond the last column, so a spare one shows which rows are too long.
    return connection.read_csv(path, names=[f"c{n}" for n in range(columns + 1)], **options, **_CSV)


def holds_other_rows(cells: Sequence[str], separators: int) -> str:
    """SQL for whether a stray quote has made later rows of a CSV file a part of one of `cells`.

    Text with line breaks is legal, so DuckDB cannot object. But unlike prose, such rows bring a
    row's number of `separators` for each line break, and have bare numbers between them.
    """
    row, separator = ", ".join(cells), r"[,;|\t]"
    breaks = r"len(regexp_extract_all(cell, '\n[^\r\n]'))"
    is_rows = (
        "contains(cell, chr(10)) "
        f"AND len(regexp_extract_all(cell, '{separator}')) >= {separators} * greatest({breaks}, 1) "
        rf"AND regexp_matches(cell, '(?m)(^|{separator})-?[\d.]+({separator}|\r|$)')"
    )
    return (  # the first test only saves time
        f"CASE WHEN contains(concat({row}), chr(10)) "
        f"THEN list_bool_or(list_transform([{row}], lambda cell: {is_rows})) END"
    )


def expected_rows(connection: Any, source: Any) -> float:
    """About how many rows there are, found without reading them."""
    if not isinstance(source, Path) or _suffix(source) in _PARQUET:
        return float(open_relation(connection, source).aggregate("count(*)").fetchall()[0][0])
    with source.open("rb") as file:
        text = stored = file.read(_SAMPLE_BYTES)
    used = len(stored)
    if _is_gzip(source):  # the module gzip reads ahead, and does not tell how much it has used
        stream = zlib.decompressobj(wbits=zlib.MAX_WBITS + 16)
        text = stream.decompress(stored, _SAMPLE_BYTES)
        used -= len(stream.unused_data or stream.unconsumed_tail)
    size = source.stat().st_size * len(text) / max(used, 1)
    lines = text.splitlines(keepends=True)[:-1]  # the last may be cut off
    return size * len(lines) / max(sum(map(len, lines)), 1)


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _flat(columns: Mapping[Any, Any]) -> dict[str, Any]:
    """A dict of columns as DuckDB takes it: arrays of one dimension and one length."""
    flat = {}
    for name, values in columns.items():
        array = np.asarray(values, None if hasattr(values, "dtype") else object)
        if array.ndim > 1:
            array = np.fromiter(array.reshape(len(array), -1).tolist(), object, len(array))
        flat[str(name)] = np.ascontiguousarray(array)
    if len(lengths := {len(array) for array in flat.values()}) != 1:
        raise OptionError(f"The columns must have one length, and have {sorted(lengths)}.")
    return flat
