"""Short texts for the values of options. A report may be shared, so secrets are withheld."""

import ast
import re
from collections.abc import Mapping
from datetime import date, time
from numbers import Number
from pathlib import PurePath

import numpy as np

from paceline.errors import OptionError
from paceline.runs.fingerprint import label, plain_label
from paceline.runtime.imports import Reference

_LONGEST_TEXT, _MOST_LEVELS = 200, 5
_MOST_KEYS, _MOST_NESTED_KEYS = 1000, 100  # a larger dict is described as one value
_CODE_OPTIONS = ("env", "eval_env", "algo", "model")
_SECRET_WORD = (
    r"(key|token|secret|passw(or)?d|passphrase|passcode|pwd|credential|cookie|session|signature"
    r"|webhook|licen[sc]e|(?<![a-z])(o?auth(?!or\b)|pass|pw|pin|sig|dsn|login|creds?|salt|jwt)"
    r"(?![a-z])|authori[sz]ation|authenticat|header)"
)
# Text is withheld if its option's name contains such a word. A number is withheld only if the name
# ends in such a word, so that `token_cost` and `max_tokens` are shown.
_NAMES_SECRET_TEXT = re.compile(_SECRET_WORD, re.IGNORECASE)
_NAMES_SECRET_NUMBER = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_LOOKS_SECRET = re.compile(
    rf"""
    {_SECRET_WORD}\w{{0,20}}['"]?\s?[=:,\s]  # password=..., in a connection string or a command
    | secret | password | bearer\s
    | ://\S*[@?] | https?://[^/\s]+/\S | :[^\s:]*@  # an address with a user, a query or a path
    | (?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{{16}}  # a long jumble of letters and digits
    | [a-f\d]{{8}}-[a-f\d]{{4}}-[a-f\d]{{4}}- | \b[spr]k[-_]
    """,
    re.IGNORECASE | re.VERBOSE,
)


def describe(name: str, value: object, nested: bool = False) -> dict[str, str]:
    """A text for the value, or for each entry of a dict under a name such as `env_kwargs.size`.

    A secret, a long value or an object is replaced by a word and a fingerprint.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and (_is_small(value) if nested else len(value) <= _MOST_KEYS):
        keys = [str(key) for key in value]
        if not any(_LOOKS_SECRET.search(key) and _is_jumble(key) for key in keys):
            entries: dict[str, str] = {}
            for key, part in zip(keys, value.values(), strict=True):
                entries |= describe(f"{name}.{_encodable(key)}", part, nested=True)
            return entries
    if not _is_plain(value):
        return {name: label(value)}
    text = _encodable(str(value))
    if len(text) > _LONGEST_TEXT:
        return {name: plain_label(text, f"long {type(value).__name__}")}
    if _is_secret(name, value, text):
        return {name: plain_label(text, "withheld")}
    return {name: text}


def describe_code(name: str, value: object) -> dict[str, str]:
    """A digest of the file in an option like `file.py:name`, which may be edited between runs."""
    if name not in _CODE_OPTIONS or not isinstance(value, str) or ".py:" not in value:
        return {}
    try:
        statements = ast.dump(ast.parse(Reference.parse(value).source or b""))  # without comments
    except (OptionError, SyntaxError):  # the file has been moved or edited since it was loaded
        return {}
    return {f"{name}.code": plain_label(statements, "version")}


def _is_small(mapping: Mapping[object, object]) -> bool:
    """Whether the dict and the dicts within it have at most _MOST_NESTED_KEYS keys in all."""
    mappings, keys = [mapping], 0
    for inner in mappings:
        keys += len(inner)
        if keys > _MOST_NESTED_KEYS:
            return False
        mappings += [part for part in inner.values() if isinstance(part, Mapping)]
    return True


def _is_plain(value: object, level: int = 0) -> bool:
    if isinstance(value, list | tuple):
        return level < _MOST_LEVELS and all(_is_plain(part, level + 1) for part in value)
    return isinstance(value, str | Number | PurePath | date | time | None)


def _is_secret(name: str, value: object, text: str) -> bool:
    if isinstance(value, bool | float | None) or name in (*_CODE_OPTIONS, "init_from"):
        return False
    if isinstance(value, int):
        return bool(_NAMES_SECRET_NUMBER.search(name))
    return bool(_NAMES_SECRET_TEXT.search(name) or _LOOKS_SECRET.search(text))


def _is_jumble(text: str) -> bool:
    return not text.replace("-", "_").isidentifier() or sum(map(str.isdigit, text)) > 2


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
