"""Spaces that remember a table's column names and text values.

They are an ordinary Box and Discrete to the networks. A policy file stores them like any space,
so a policy that was trained on a table takes and gives the table's own values.
"""

import reprlib
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

UNKNOWN = -1  # the index of a value that is none of a Categories' labels


class Columns(spaces.Box):
    """A number for each named column. A value is an array in that order, or a dict by name."""

    def __init__(self, names: Sequence[str], box: spaces.Box, *, observed: bool = False) -> None:
        """`observed` means that the bounds are only the range of the values in a log."""
        vars(self).update(vars(box))
        self.names, self.observed = tuple(names), observed
        if box.shape != (len(self.names),):
            raise ValueError(f"{box} does not have one element for each of {self.names}")

    def numbers(self, value: Any) -> Any:
        if not hasattr(value, "keys"):
            return value
        missing = [name for name in self.names if name not in value]
        if missing and set(map(type, value.keys())) == {int}:
            return value  # a pandas Series that is indexed by position
        if missing:
            raise ValueError(f"it lacks the column {missing[0]!r}")
        return np.stack([np.squeeze(value[name]) for name in self.names], axis=-1)

    def __repr__(self) -> str:
        return f"{super().__repr__()} of {', '.join(self.names)}"


class Categories(spaces.Discrete):
    """A choice among labels. Where the labels are text, a label's index may stand for it."""

    def __init__(self, labels: Sequence[Any]) -> None:
        super().__init__(len(labels))
        self.labels = tuple(x.item() if isinstance(x, np.generic) else x for x in labels)
        self._indices = {_plain(label): index for index, label in enumerate(self.labels)}
        self.is_text = all(isinstance(label, str) for label in self.labels)
        if not (self.is_text or all(isinstance(label, int | float) for label in self.labels)):
            raise ValueError("labels are all text, or all numbers")
        if len(self._indices) != len(self.labels):
            raise ValueError(f"some of the labels {reprlib.repr(self.labels)} are the same")

    def numbers(self, value: Any) -> NDArray[Any]:
        """The index of a label, or of each in an array. It is UNKNOWN for any other text."""
        values = np.asarray(value, object)
        return np.reshape([self._index(label) for label in values.flat], values.shape)

    def _index(self, label: Any) -> Any:
        if isinstance(label, str):
            return self._indices.get(_plain(label), UNKNOWN)
        if self.is_text:
            return self._indices.get(str(label), label)
        return self._indices.get(label, UNKNOWN)

    def labels_at(self, indices: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.array(self.labels, object)[indices])

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        return self.labels[super().sample(*args, **kwargs)]

    def contains(self, x: Any) -> bool:
        return bool(np.isscalar(x) and super().contains(self._index(x)))

    def __repr__(self) -> str:
        count = f", {self.n} in all" if self.n > reprlib.aRepr.maxlist else ""
        return f"Categories({reprlib.repr(list(self.labels))}{count})"


def is_observed(space: spaces.Space[Any]) -> bool:
    """Whether a space's bounds are only the range of the values in a log."""
    return isinstance(space, Columns) and space.observed


class Row(np.ndarray[Any, Any]):
    """A value of Columns for a user's function, which may index it by position or by name."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: NDArray[Any], names: tuple[str, ...]) -> "Row":
        row = values.view(cls)
        row.names = names
        return row

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                raise KeyError(key)
            key = self.names.index(key)
        return np.asarray(self)[key]


def _plain(label: Any) -> Any:
    """Text as tables are read: without spaces around it, and with accents in their usual form."""
    return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label
