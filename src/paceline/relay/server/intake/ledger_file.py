"""The SQLite file in which a policy's decisions wait for their rewards."""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

from paceline.data.storage import FORMAT, check_format, writing
from paceline.errors import FileError
from paceline.relay.server.intake.journal import FILE_MODE, FOLDER_MODE, MOST_CLIENTS

_KEPT_STRAYS = 1_000_000  # an agent that was cut off for long may still bring their decisions
_MOST_WRITTEN = 64  # rows in one statement; an old SQLite takes at most 999 values
_WRITE_BACK_ROWS = 1000
_SWEEPS = 1024  # `forget` goes through the ids in this many parts

# A commit is one write to the operating system, so it survives a kill without waiting for the disk.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 10000;
PRAGMA cache_size = -16000;

-- A decision's key is the time when it was made, in nanoseconds, raised a little where needed.
CREATE TABLE IF NOT EXISTS decisions (
    key INTEGER PRIMARY KEY, made REAL, state INTEGER, reward REAL, metrics TEXT,
    id TEXT, choice BLOB, step BLOB
);
-- The latest decision with each id. These rows stay for as long as the recording has the decision.
CREATE TABLE IF NOT EXISTS ids (tag INTEGER PRIMARY KEY, key INTEGER);
-- Rewards whose decision has not come.
CREATE TABLE IF NOT EXISTS strays (
    tag INTEGER UNIQUE, given REAL, reward REAL, metrics TEXT, counted INTEGER DEFAULT 0
);
CREATE INDEX IF NOT EXISTS uncounted ON strays (given) WHERE NOT counted;
-- Each agent's latest request, and the time and key of its latest decision.
CREATE TABLE IF NOT EXISTS senders (client TEXT UNIQUE, sequence TEXT, made REAL, key INTEGER);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT OR IGNORE INTO notes VALUES ('format', {FORMAT});
"""


class State(IntEnum):
    """Of a row of `decisions`."""

    WAITING = 0
    REWARDED = 1
    DEFAULTED = 2
    CONFLICTING = 3


def tag_of(id_: str) -> int:
    """A hash that stands for an id in the index, which is then a fraction of the size."""
    return int.from_bytes(hashlib.blake2b(id_.encode(), digest_size=8).digest(), signed=True)


class LedgerFile:
    """One connection, which threads take turns to use. Failures are raised as FileErrors.

    Python's sqlite3 gives up the GIL for each statement and each row. Beside a busy thread, getting
    it back costs far more than the work. So `read_many` and `write_many` move many rows as one.

    Attributes:
        notes: The table of that name, which holds counts and positions.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.lock = path, threading.RLock()
        self._sweep = self._written_back = 0
        with writing(path):
            path.parent.parent.mkdir(FOLDER_MODE, exist_ok=True)
            path.parent.mkdir(FOLDER_MODE, exist_ok=True)
            path.touch(FILE_MODE)
        try:
            self._db = sqlite3.connect(path, check_same_thread=False, cached_statements=512)
            self._db.executescript(_SCHEMA)
            self._second_db = sqlite3.connect(path, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._failure(error) from None
        self.notes: dict[str, Any] = dict(self.read("SELECT * FROM notes"))
        self._noted: dict[str, Any] = {}  # by the transaction under way
        check_format(path, self.notes["format"])

    def close(self) -> None:
        with self.lock:
            self._second_db.close()
            self._db.close()

    def write_back(self) -> None:
        """Copy SQLite's log into the file if it has grown, while other threads carry on. Otherwise
        the commit that fills the log would copy all of it, and stall its request for 0.1 s."""
        if self._db.total_changes - self._written_back >= _WRITE_BACK_ROWS:
            self._written_back = self._db.total_changes
            try:
                self._second_db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    def read(self, query: str, *values: object) -> list[Any]:
        with self.lock:
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    def read_many(self, columns: str, source: str, *values: object) -> list[list[Any]]:
        """SELECT `columns` FROM `source`, in no certain order. Floats may be cut to 15 digits."""
        query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        return list(json.loads(self.read(query, *values)[0][0]))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The methods below must be called within one."""
        with self.lock:
            self._noted = {}
            try:
                with self._db:
                    yield
                    self.write_many("REPLACE INTO notes VALUES {}", list(self._noted.items()))
            except sqlite3.Error as error:
                raise self._failure(error) from None
            self.notes |= self._noted

    def write(self, statement: str, *values: object) -> int:
        """Returns the number of rows that it has changed."""
        return self._db.execute(statement, values).rowcount

    def write_many(self, statement: str, rows: Sequence[Collection[object]]) -> None:
        """Run a statement, in which `{}` stands for a list of rows."""
        for start in range(0, len(rows), _MOST_WRITTEN):
            part = rows[start : start + _MOST_WRITTEN]
            places = f"({','.join('?' * len(part[0]))})"
            values = [value for row in part for value in row]
            self._db.execute(statement.format(",".join([places] * len(part))), values)

    def note(self, **notes: object) -> None:
        self._noted |= notes

    def count(self, **counts: int) -> None:
        self._noted |= {name: self.notes.get(name, 0) + n for name, n in counts.items() if n}

    def forget(self, decisions: int, ids: int, overdue: float, most: int) -> bool:
        """Delete some of the `decisions` and `ids` up to these keys, and count the strays from
        before the time `overdue` as unmatched. Returns whether it stopped at `most` decisions."""
        self._sweep, part = (self._sweep + 1) % _SWEEPS, 2**64 // _SWEEPS
        low = self._sweep * part - 2**63
        forgotten = self.write(
            "DELETE FROM decisions WHERE key IN "
            "(SELECT key FROM decisions WHERE key <= ? ORDER BY key LIMIT ?)",
            *(decisions, most),
        )
        self.write(
            "DELETE FROM ids WHERE tag BETWEEN ? AND ? AND key <= ? "
            "AND key NOT IN (SELECT key FROM decisions)",
            *(low, low + part - 1, ids),
        )
        update = "UPDATE strays SET counted = 1 WHERE NOT counted AND given < ?"
        self.count(unmatched_rewards=self.write(update, overdue))
        self.write(
            "DELETE FROM strays WHERE counted AND rowid < (SELECT max(rowid) FROM strays) - ?",
            _KEPT_STRAYS,
        )
        self.write(
            "DELETE FROM senders WHERE rowid IN "
            "(SELECT rowid FROM senders ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            MOST_CLIENTS,
        )
        return forgotten == most

    def _failure(self, error: sqlite3.Error) -> FileError:
        return FileError(
            f"Cannot use {self._path}: {error}. If the disk is full, make room. If the file is "
            "damaged, move its folder away, which gives up the decisions that wait for rewards."
        )
