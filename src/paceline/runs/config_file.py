"""TOML files of options: those that users write, and the config.toml of a run folder."""

import codecs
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
from paceline.options import AUTO, SHAPE_OPTIONS, ModelOptions, OptionGroup
from paceline.runs.descriptions import describe, describe_code
from paceline.runs.fingerprint import label, plain_label
from paceline.runtime.imports import Reference
from paceline.runtime.nesting import MOST_DEPTH, TooDeepError, check_depth, read_json

Place = list[str | int]  # an option's name, then the keys and indices that lead to a part of it

MAX_CONFIG_BYTES = 1 << 20  # the size limit for a file of options; a run's config.toml is exempt
_OPENING = b"format = "
# A file that is cut off between two lines is still valid TOML, so a run's file marks its end.
_END_NOTICE, _END = b"# A run's options, down to the line that says End.\n", b"# End"
# The options that decide what a score means.
_TASK = (
    *("env", "env_kwargs", "max_episode_steps", "opponents"),
    *("eval_env", "eval_env_kwargs", "eval_episodes"),
)
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
# TOML's four kinds of string, and comments. An unclosed string matches too, which keeps the
# time of the search linear.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|"(?:\\.|[^"\\\n])*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_KEY_OF_TOO_MANY_PARTS = re.compile(rf"(?:\.[\w \t-]*+){{{MOST_DEPTH + 1}}}")


@dataclass(frozen=True)
class ConfigFile:
    values: dict[str, Any]  # the options by name, and `env` if the file has it
    unsaved: list[str]  # the options that were Python objects, which a file cannot hold
    # Labels (name and fingerprint) of unsaved options, their dict entries, and `file.py:name` code.
    labels: dict[str, str] = field(default_factory=dict)
    following: list[str] = field(default_factory=list)  # learning rates that default to `lr`

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
        if "format" in values:  # only a run's config.toml has this key
            check_format(path, values.pop("format"))
            values = _with_later_options(values)
        unsaved, labels = values.pop("unsaved", []), values.pop("labels", {})
        values = _with_tuples(values, values.pop("tuples", []))
        # The user may have edited the file, so none of these entries is trusted to have its type.
        unsaved = [str(name) for name in unsaved] if isinstance(unsaved, list) else []
        labels = {n: str(text) for n, text in labels.items()} if isinstance(labels, dict) else {}
        follows_lr = values.pop("following", None) == ["vf_lr"]
        return cls(values, unsaved, labels, ["vf_lr"] if follows_lr else [])

    @classmethod
    def read_whole(cls, path: Path) -> "ConfigFile":
        """Read a run's config.toml. A truncated one is refused, as defaults would fill the gaps."""
        config, content = cls.read(path), path.read_bytes()
        has_last_table = {"env_kwargs", "spaces"} & {*config.values, *config.unsaved}
        if not has_last_table or (_END_NOTICE.strip() in content and _END not in content):
            raise DamagedFileError(
                f"{path} is cut off, so some of the run's options are lost. Put a whole copy "
                "back. The run's policies load without it."
            )
        return config

    @classmethod
    def of(cls, env: object, options: OptionGroup) -> "ConfigFile":
        """A run's config. `env` is an environment's name, a Python object, or None if unknown."""
        values: dict[str, Any] = {}
        labels: dict[str, str] = {}
        details: dict[str, str] = {}
        # `out` and `quiet` belong to this invocation, and must not carry over to a repeat.
        left_out = {"out", "quiet", *options.unused()}
        given_env = [] if env is None else [("env", env)]
        for name, value in [*given_env, *options]:
            if name in left_out:
                continue
            try:
                values[name] = AUTO if name in options.adaptive() else _as_toml(name, value)
            except (TypeError, ValueError):
                labels[name] = label(value)
                if isinstance(value, dict):
                    details |= describe(name, value)
            details |= describe_code(name, values.get(name))
        unsaved = ["env", *labels] if env is None else list(labels)
        return cls(values, unsaved, details | labels)

    def write(self, path: Path) -> None:
        # TOML gives tuples back as lists, and an environment may tell (3, 3) from [3, 3].
        parts = (part for name in _ARGUMENTS for part in _parts(self.values.get(name), [name]))
        tuples = [place for place, part in parts if isinstance(part, tuple)]
        notes = {"unsaved": self.unsaved, "labels": self.labels, "tuples": tuples}
        notes["following"] = self.following
        values = {name: _or_json(value) for name, value in self.values.items()}
        body = tomli_w.dumps({key: note for key, note in notes.items() if note} | values)
        head = b"%s%d\n%s" % (_OPENING, FORMAT, _END_NOTICE)
        write_atomically(path, b"%s%s\n%s\n" % (head, body.encode(), _END))

    def task(self) -> dict[str, str]:
        """Labels of the options that define the task, as far as they are known.

        A named environment is labelled by its name alone, so its code may be fixed or moved.
        """
        task = {
            name: plain_label(_or_json(self.values[name])) for name in _TASK if name in self.values
        }
        task |= {name: self.labels[name] for name in _TASK if name in self.labels}
        env = self.name_of("env")
        if env and ("env" in self.values or env.isidentifier()):
            task["env"] = plain_label(env)
        return task

    def name_of(self, option: str) -> str | None:
        """The name of the class or function in an option, without its module or file."""
        if option in self.values:
            return str(self.values[option]).rpartition(":")[2]
        return self.labels.get(option, "").rpartition(" #")[0] or None

    def overridden_by(
        self, overrides: dict[str, Any], needed: list[str] | None = None
    ) -> dict[str, Any]:
        """The values with `overrides` applied, which must supply the unsaved options.

        If `needed` is given, only those of the unsaved options have to be supplied.
        """
        missing = [n for n in self.unsaved if n not in overrides and (not needed or n in needed)]
        if missing:
            raise OptionError(
                f"This run was given {' and '.join(missing)} as Python objects, which its "
                f"config.toml cannot hold. Pass again: {', '.join(f'{n}=...' for n in missing)} "
                f"({', '.join('--' + n.replace('_', '-') for n in missing)} on the command line)."
            )
        return self.values | overrides


def _with_later_options(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in options that are newer than a stored run, with values that match how it trained."""
    if "normalize_images" not in values:  # release 0.1
        values = {"normalize_images": False, "noise_exponent": 0.0, "past_selves": 0.0} | values
    if "exploration_steps" in values:  # a DQN run
        values.setdefault("joint_choices", False)
    switches = (name for name in SHAPE_OPTIONS if ModelOptions.model_fields[name].default is False)
    return dict.fromkeys(switches, False) | {"filters": []} | values


def _as_toml(name: str, value: Any) -> Any:
    """The value to store for an option. Raises TypeError or ValueError if it cannot be stored."""
    if value is None:
        return "none"
    if name in ("algo", "model") and isinstance(value, str) and ".py:" in value:
        return str(Reference.parse(value))  # with an absolute path, for a resume elsewhere
    check_depth(value)  # `read_toml` would refuse a value that is nested too deeply
    for _, part in _parts(value, [name]):
        if isinstance(part, dict) and not all(isinstance(key, str) for key in part):
            raise TypeError("keys must be strings")
        loses_type = isinstance(part, Enum | Decimal | dict | list | tuple)
        if name in _ARGUMENTS and loses_type and type(part) not in (dict, list, tuple):
            raise TypeError("an enum, a named tuple or the like would come back as a plain value")
    _or_json(value)  # raises if neither TOML nor JSON can hold the value
    return value


def _or_json(value: Any) -> Any:
    try:
        tomli_w.dumps({"": value}).encode()
    except (TypeError, UnicodeError):
        return json.dumps(value)  # TOML cannot hold a None, as in env_kwargs
    return value


def _parts(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Yield each part of nested dicts, lists and tuples with its place, inner parts first."""
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(part, [*place, key])
    yield place, value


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


@contextmanager
def reading_options(path: Path) -> Iterator[bytes]:
    """Yield a file's content, and turn failures to read or parse it into a FileError."""
    try:
        with path.open("rb") as file:
            # The read is capped, since a pipe or a device has no known size and may never end.
            content = file.read(MAX_CONFIG_BYTES + 1)
            if len(content) > MAX_CONFIG_BYTES:
                is_runs_config = content.removeprefix(codecs.BOM_UTF8).startswith(_OPENING)
                if not (is_runs_config and path.is_file()):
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
            text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
            # tomllib's time and memory grow with the square of the number of a key's parts.
            if _KEY_OF_TOO_MANY_PARTS.search(_STRING_OR_COMMENT.sub("", text)):
                raise TooDeepError
            values = tomllib.loads(text)
            for value in values.values():
                check_depth(value)
            return values
    except ValueError as error:  # bad syntax, or an integer with too many digits for Python
        raise FileError(
            f'{path} is not valid TOML: {error}. Write lines such as algo = "ppo" and lr = 0.001.'
        ) from None
