"""Files of options: the user's own, and the resolved one in a run folder."""

import codecs
import io
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import tomli_w

from paceline.data.storage import FORMAT, DamagedFileError, check_format, write_atomically
from paceline.errors import FileError, OptionError
from paceline.options import AUTO, OptionGroup
from paceline.runs.descriptions import describe, describe_code
from paceline.runs.fingerprint import label, plain_label
from paceline.runtime.imports import Reference
from paceline.runtime.nesting import MOST_DEPTH, TooDeepError, check_depth, read_json

MAX_CONFIG_BYTES = 1 << 20  # of a file that Paceline did not write
_OPENING = b"format = "
# A file that is cut off between two lines is still TOML.
_PROMISE, _END = b"# A run's options, down to the line that says End.\n", b"# End"
# The options that decide what a score means.
_TASK = (
    *("env", "env_kwargs", "max_episode_steps", "opponents"),
    *("eval_env", "eval_env_kwargs", "eval_episodes"),
)
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
# TOML's four kinds of string, and a comment. One that is left open matches too, so that no text is
# scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_KEY_OF_TOO_MANY_PARTS = re.compile(rf"(?:\.[\w \t-]*+){{{MOST_DEPTH + 1}}}")
# What a run of release 0.1 did, which had none of these options.
_AS_IN_FIRST_RELEASE = {"normalize_images": False, "noise_exponent": 0.0, "past_selves": 0.0}


@dataclass(frozen=True)
class ConfigFile:
    """The content of a file of options."""

    values: dict[str, Any]  # options, and perhaps `env`
    unsaved: list[str]  # those that were Python objects, which a file cannot hold
    # These tell apart the objects, their entries, and the code in files. Older files lack them.
    labels: dict[str, str] = field(default_factory=dict)
    following: list[str] = field(default_factory=list)  # rates that were not given, and follow lr

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
        if "format" in values and "normalize_images" not in values:
            values = _AS_IN_FIRST_RELEASE | values
        if "format" in values and "exploration_steps" in values:
            values.setdefault("joint_choices", False)  # a DQN run that began before that option
        check_format(path, values.pop("format", FORMAT))
        unsaved, labels = values.pop("unsaved", []), values.pop("labels", {})
        values = _with_tuples(values, values.pop("tuples", []))
        names = [str(name) for name in unsaved] if isinstance(unsaved, list) else []
        known = labels if isinstance(labels, dict) else {}
        following = ["vf_lr"] if values.pop("following", None) == ["vf_lr"] else []
        return cls(values, names, {name: str(text) for name, text in known.items()}, following)

    @classmethod
    def read_whole(cls, path: Path) -> "ConfigFile":
        """A run's own file, where defaults must not stand in for options that were lost."""
        config, content = cls.read(path), path.read_bytes()
        has_last_table = {"env_kwargs", "spaces"} & {*config.values, *config.unsaved}
        if not has_last_table or (_PROMISE.strip() in content and _END not in content):
            raise DamagedFileError(
                f"{path} is cut off, so some of the run's options are lost. Put a whole copy "
                "back. The run's policies load without it."
            )
        return config

    @classmethod
    def of(cls, env: object, options: OptionGroup) -> "ConfigFile":
        """`env` is the text that finds the environment again, or else the object, if any."""
        values: dict[str, Any] = {}
        labels: dict[str, str] = {}
        details: dict[str, str] = {}
        left_out = {"out", "quiet", *options.unused()}  # the first two are of this invocation
        for name, value in [*[("env", env)] * (env is not None), *options]:
            if name in left_out:
                continue
            try:
                values[name] = AUTO if name in options.adaptive() else _as_toml(name, value)
            except (TypeError, ValueError):
                labels[name] = label(value)
                if isinstance(value, dict):
                    details |= describe(name, value)
            details |= describe_code(name, values.get(name))
        return cls(values, ["env"] * (env is None) + list(labels), details | labels)

    def write(self, path: Path) -> None:
        tuples = [p for n in _ARGUMENTS for p in _tuple_places(self.values.get(n), [n])]
        objects = {"unsaved": self.unsaved, "labels": self.labels, "tuples": tuples}
        objects["following"] = self.following
        values = {name: _or_json(value) for name, value in self.values.items()}
        body = tomli_w.dumps({key: part for key, part in objects.items() if part} | values)
        head = b"%s%d\n%s" % (_OPENING, FORMAT, _PROMISE)
        write_atomically(path, b"%s%s\n%s\n" % (head, body.encode(), _END))

    def task(self) -> dict[str, str]:
        """Labels of the options that define the task, as far as they are known.

        An environment with a name of its own goes by that, so its code may be mended or moved.
        """
        marks = {
            name: plain_label(_or_json(self.values[name])) for name in _TASK if name in self.values
        }
        marks |= {name: self.labels[name] for name in _TASK if name in self.labels}
        env = self.name_of("env")
        if env and ("env" in self.values or env.isidentifier()):
            marks["env"] = plain_label(env)
        return marks

    def name_of(self, option: str) -> str | None:
        """What the code in an option is called, without its module or file."""
        if option in self.values:
            return str(self.values[option]).rpartition(":")[2]
        return self.labels.get(option, "").rpartition(" #")[0] or None

    def overridden_by(
        self, given: dict[str, Any], needed: list[str] | None = None
    ) -> dict[str, Any]:
        """The file's values under those `given`, which must supply what the file could not hold."""
        if missing := [n for n in self.unsaved if n not in given and n in (needed or self.unsaved)]:
            raise OptionError(
                f"This run was given {' and '.join(missing)} as Python objects, which its "
                f"config.toml cannot hold. Pass again: {', '.join(f'{n}=...' for n in missing)} "
                f"({', '.join('--' + n.replace('_', '-') for n in missing)} on the command line)."
            )
        return self.values | given


def _as_toml(name: str, value: Any) -> Any:
    if value is None:
        return "none"
    if name in ("algo", "model") and isinstance(value, str) and ".py:" in value:
        return str(Reference.parse(value))  # absolute, to be found from any folder
    if isinstance(value, Path) and name == "replay_from":
        return str(value.expanduser().absolute())
    check_depth(value)  # or the file could not be read back
    _check_keys(value)
    if name in _ARGUMENTS:
        _check_types(value)
    _or_json(value)  # which refuses what neither can hold
    return value


def _or_json(value: Any) -> Any:
    try:
        tomli_w.dumps({"": value}).encode()
    except (TypeError, UnicodeError):
        return json.dumps(value)  # a None among env_kwargs, which TOML has no word for
    return value


def _tuple_places(value: Any, place: list[str | int]) -> Iterator[list[str | int]]:
    """The keys that lead to each tuple, inner ones first. TOML would give back lists, and to an
    environment the position (3, 3) is not [3, 3]."""
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tuple_places(part, [*place, key])
    if isinstance(value, tuple):
        yield place


def _with_tuples(values: dict[str, Any], places: Any) -> dict[str, Any]:
    for place in places if isinstance(places, list) else ():
        with suppress(LookupError, TypeError, ValueError):  # the user may have edited the arguments
            name, *inner, last = place
            if isinstance(values[name], str):
                values[name] = read_json(values[name])
            holder = reduce(getitem, inner, values[name])
            if isinstance(holder[last], list):
                holder[last] = tuple(holder[last])
    return values


def _check_keys(value: Any) -> None:
    """JSON would turn the key 1 into "1", and the environment would get another argument."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("keys must be strings")
        value = list(value.values())
    for part in value if isinstance(value, list | tuple) else ():
        _check_keys(part)


def _check_types(value: Any) -> None:
    """An enum, a named tuple or a defaultdict would come back from the file as a plain value."""
    if type(value) in (dict, list, tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _check_types(part)
    elif isinstance(value, Enum | Decimal | dict | list | tuple):
        raise TypeError("the file would change its type")


@contextmanager
def reading_options(path: Path) -> Iterator[bytes]:
    """Give the content of a file of options, and word the failures that every format shares."""
    try:
        with path.open("rb") as file:
            # A pipe or a device has no size to go by, and may never end.
            content = file.read(MAX_CONFIG_BYTES + 1)
            if len(content) > MAX_CONFIG_BYTES:
                if not (
                    content.removeprefix(codecs.BOM_UTF8).startswith(_OPENING) and path.is_file()
                ):
                    raise FileError(
                        f"{path} is larger than 1 MiB, which only a run's own config.toml may be."
                    )
                content += file.read()
        yield content
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise FileError(f"{path} does not fit in memory, so it is no file of options.") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, TooDeepError):
        raise FileError(
            f"{path} is nested too deeply. An option may have {MOST_DEPTH} levels at most."
        ) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with reading_options(path) as content:
            text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
            # tomllib's time and memory grow with the square of the number of a key's parts.
            if _KEY_OF_TOO_MANY_PARTS.search(_STRING_OR_COMMENT.sub("", text)):
                raise TooDeepError
            values = tomllib.loads(text)
            for value in values.values():
                check_depth(value)
            return values
    except ValueError as error:  # also for a number of more digits than Python converts
        raise FileError(
            f'{path} is not valid TOML: {error}. Write lines such as algo = "ppo" and lr = 0.001.'
        ) from None
