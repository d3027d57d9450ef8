"""The environment's own metrics, as columns of the log."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import fsum, nan
from typing import Any

from paceline.data.experience import EpisodeInfo
from paceline.runs.progress import Row

MOST_INFO_COLUMNS = 64


class InfoStats:
    """Each key's mean over those of an update's finished episodes that have it."""

    def __init__(self, sum_keys: Iterable[str]) -> None:
        self._columns = {f"Sum/{key}": nan for key in sum_keys}  # stand until more episodes finish
        self._warned = False

    def describe(self) -> list[tuple[str, float]]:
        return list(self._columns.items())

    def restore(self, saved: Any) -> None:
        self._columns = dict(saved)

    def record(
        self, infos: Iterable[EpisodeInfo], finished: bool, warn: Callable[[str], None]
    ) -> Row:
        found = defaultdict[str, list[float]](list)
        for info in infos:
            for prefix, values in (("Sum", info.sums), ("Info", info.last)):
                for key, value in values.items():
                    found[f"{prefix}/{key}"].append(value)
        if finished:
            self._columns = dict.fromkeys(self._columns, nan)
        room = MOST_INFO_COLUMNS - sum(name.startswith("Info/") for name in self._columns)
        for name in sorted(found):  # whatever the order in which actors came upon them
            room -= name.startswith("Info/") and name not in self._columns
            if room >= 0 or name in self._columns or name.startswith("Sum/"):
                self._columns[name] = fsum(found[name]) / len(found[name])
            elif not self._warned:
                self._warned = True
                warn(
                    f"Only the first {MOST_INFO_COLUMNS} keys of info become columns, so {name!r} "
                    "and any later ones are not logged. Take what you do not need out of info."
                )
        return dict(self._columns)
