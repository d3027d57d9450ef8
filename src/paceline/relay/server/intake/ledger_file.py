"""The SQLite file in which a policy's decisions wait for their rewards."""

import hashlib
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

from paceline.data.storage import FORMAT, check_format, writing
from paceline.errors import FileError
from paceline.relay.server.intake.journal import FILE_MODE, FOLDER_MODE, MOST_CLIENTS

_KEPT_STRAYS = 1_000_000  # an agent that was cut off for long may still bring their decisions
_SWEEPS = 1024  # `forget` goes through the ids in this many parts

# A commit is one write to the operating system, so it survives a kill without waiting for the disk.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 4000;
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

    Attributes:
        notes: The table of that name, which holds counts and positions.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._sweep, self.lock = path, 0, threading.RLock()
        with writing(path):
            path.parent.parent.mkdir(FOLDER_MODE, exist_ok=True)
            path.parent.mkdir(FOLDER_MODE, exist_ok=True)
            path.touch(FILE_MODE)
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise self._failure(error) from None
        self.notes: dict[str, Any] = dict(self.read("SELECT * FROM notes"))
        check_format(path, self.notes["format"])

    def read(self, query: str, *values: object) -> list[Any]:
        with self.lock:
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    @contextmanager
    def changing(self, **notes: object) -> Iterator[tuple[sqlite3.Connection, Counter[str]]]:
        """One transaction, which also sets `notes`, and raises the counts that the block names."""
        counts: Counter[str] = Counter()
        with self.lock:
            try:
                with self._db:
                    yield self._db, counts
                    notes |= {name: self.notes.get(name, 0) + n for name, n in counts.items()}
                    if notes:
                        self._db.executemany("REPLACE INTO notes VALUES (?, ?)", notes.items())
            except sqlite3.Error as error:
                raise self._failure(error) from None
            self.notes |= notes

    def note(self, **notes: object) -> None:
        with self.changing(**notes):
            pass

    def forget(self, decisions: int, ids: int, overdue: float, most: int) -> bool:
        """Delete some of the `decisions` and `ids` up to these keys, and count the strays from
        before the time `overdue` as unmatched. Returns whether it stopped at `most` decisions."""
        self._sweep, part = (self._sweep + 1) % _SWEEPS, 2**64 // _SWEEPS
        low = self._sweep * part - 2**63
        with self.changing() as (db, counts):
            forgotten = db.execute(
                "DELETE FROM decisions WHERE key IN "
                "(SELECT key FROM decisions WHERE key <= ? ORDER BY key LIMIT ?)",
                (decisions, most),
            ).rowcount
            db.execute(
                "DELETE FROM ids WHERE tag BETWEEN ? AND ? AND key <= min(?, "
                "coalesce((SELECT min(key) FROM decisions) - 1, key))",
                (low, low + part - 1, ids),
            )
            counts["unmatched_rewards"] += db.execute(
                "UPDATE strays SET counted = 1 WHERE NOT counted AND given < ?", (overdue,)
            ).rowcount
            db.execute(
                "DELETE FROM strays WHERE counted AND rowid < (SELECT max(rowid) FROM strays) - ?",
                (_KEPT_STRAYS,),
            )
            db.execute(
                "DELETE FROM senders WHERE rowid IN "
                "(SELECT rowid FROM senders ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (MOST_CLIENTS,),
            )
        return forgotten == most

    def close(self) -> None:
        with self.lock:
            self._db.close()

    def _failure(self, error: sqlite3.Error) -> FileError:
        return FileError(
            f"Cannot use {self._path}: {error}. If the disk is full, make room. If the file is "
            "damaged, move its folder away, which gives up the decisions that wait for rewards."
        )
