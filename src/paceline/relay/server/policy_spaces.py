"""The policies of a server and their spaces, from whichever way the user gave them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.spaces.candidates import observation_leaves
from paceline.data.spaces.description import describe, rebuild
from paceline.data.spaces.tree import Space
from paceline.envs import EnvSource, Task
from paceline.envs.policy_mapping import PolicySpaces, map_policies
from paceline.errors import MALFORMED, OptionError
from paceline.relay.server.options import ServeOptions

SPACE_KEYS = ("observation_space", "action_space")
_EXAMPLE = '{type = "Box", shape = [4], low = -1, high = 1} or {type = "Discrete", n = 2}'


def find_policies(
    options: ServeOptions, values: Mapping[str, Any]
) -> tuple[dict[str, PolicySpaces], Task | None]:
    """Each policy's spaces by name, and the environment that they came from, if any."""
    sizes, pair = (options.obs_dim, options.act_dim), [values.get(key) for key in SPACE_KEYS]
    has_pair = [space is not None for space in pair]
    ways = (any(has_pair), "spaces" in values, bool(options.spaces_from), any(sizes))
    if sum(ways) != 1 or any(has_pair) != all(has_pair) or any(sizes) != all(sizes):
        raise OptionError(
            "A server needs its spaces, in exactly one way: observation_space and action_space, "
            "a [spaces.NAME] table for each policy, spaces_from=ENV, or obs_dim and act_dim. "
            "Without any, it takes those of init_from."
        )
    if options.spaces_from:
        task = inspect_task(options.spaces_from, options)
        return map_policies(task.spaces, options.policies), task
    if options.obs_dim and options.act_dim:
        count = options.act_dim
        actions = spaces.Discrete(count) if options.discrete else spaces.Box(-1, 1, (count,))
        pair = [spaces.Box(-np.inf, np.inf, (options.obs_dim,)), actions]
    tables = values["spaces"] if "spaces" in values else _as_tables(*pair)
    if not (isinstance(tables, dict) and tables):
        raise OptionError("spaces must hold a table for each policy, such as [spaces.player].")
    return {name: _read_policy(name, table) for name, table in tables.items()}, None


def inspect_task(env: str, options: ServeOptions) -> Task:
    return Task.inspect(EnvSource.of(env, options.env_kwargs, None), vector=True)


def spaces_of(specs: Mapping[str, ModelSpec]) -> dict[str, PolicySpaces]:
    return {
        name: PolicySpaces(spec.agents, spec.observations.space, spec.actions.space)
        for name, spec in specs.items()
    }


def describe_policies(policies: Mapping[str, PolicySpaces]) -> dict[str, Any]:
    """The `[spaces.NAME]` tables of config.toml. Spaces are JSON text, since TOML has no null."""
    return {
        name: {"agents": list(policy.agents)}
        | {key: json.dumps(describe(s)) for key, s in zip(SPACE_KEYS, policy[1:], strict=True)}
        for name, policy in policies.items()
    }


def _as_tables(observations: Any, actions: Any) -> dict[Any, Any]:
    """A table of both spaces for each policy. Each argument is a dict by policy name, or one space
    that all the policies share."""
    pair = dict(zip(SPACE_KEYS, (observations, actions), strict=True))
    named = [key for key, value in pair.items() if _is_by_policy(value)]
    if len(named) == 2 and observations.keys() != actions.keys():
        raise OptionError(
            f"observation_space names the policies {list(observations)}, and action_space "
            f"{list(actions)}. They must name the same."
        )
    return {
        name: {key: value[name] if key in named else value for key, value in pair.items()}
        for name in (pair[named[0]] if named else [SOLE_AGENT])
    }


def _is_by_policy(value: object) -> bool:
    return isinstance(value, dict) and not isinstance(value.get("type"), str)


def _read_policy(name: object, table: object) -> PolicySpaces:
    if not (isinstance(name, str) and name.isprintable() and name and not name.startswith("$")):
        raise OptionError(f"A policy's name must be plain text, such as 'player', not {name!r}.")
    if not (isinstance(table, dict) and table.keys() - {"agents"} == set(SPACE_KEYS)):
        raise OptionError(f"[spaces.{name}] must have the keys {' and '.join(SPACE_KEYS)}.")
    agents = table.get("agents", [name])
    if not (isinstance(agents, list) and agents and all(isinstance(a, str) for a in agents)):
        raise OptionError(f"agents, in [spaces.{name}], must be a list of names.")
    observations, actions = (_read_space(key, table[key]) for key in SPACE_KEYS)
    return PolicySpaces(tuple(agents), observations, actions)


def _read_space(key: str, value: object) -> Space:
    if isinstance(value, spaces.Space):
        observation_leaves(value)  # raises if this kind of space is not supported
        return value
    try:
        return rebuild(json.loads(value) if isinstance(value, str) else _complete(value))
    except MALFORMED as error:
        raise OptionError(
            f"{key} is not a space ({error}). Give a Gymnasium space, or in a file a table such "
            f"as {_EXAMPLE}."
        ) from None


def _complete(table: Any) -> dict[str, Any]:
    """Fill in the defaults of a space's table from a TOML file, so that `rebuild` takes it."""
    if not isinstance(table, dict):
        raise TypeError(f"it is a {type(table).__name__}")
    kind = table.get("type")
    defaults: dict[str, Any] = {"start": 0, "dtype": "int64"}
    if kind == "Box":
        defaults = {"low": None, "high": None, "dtype": "float32"}
    elif kind == "MultiDiscrete":
        defaults["start"] = np.zeros_like(table["nvec"]).tolist()
    elif kind == "Sequence":
        defaults = {"item": None, "stack": True}
    full = defaults | table
    if unknown := table.keys() - {*defaults, "type", "shape", "n", "nvec", "items"}:
        raise ValueError(f"it has the keys {sorted(unknown)}")
    if kind == "Dict":  # sorted, as Gymnasium sorts the keys of a plain dict
        full["items"] = [[key, _complete(part)] for key, part in sorted(table["items"].items())]
    elif kind == "Tuple":
        full["items"] = [_complete(part) for part in table["items"]]
    elif kind == "Sequence":
        full["item"] = _complete(table["item"])
    elif kind == "Box":
        for side in ("low", "high"):
            bounds = np.ravel(full[side]).tolist()
            if len(bounds) not in (1, np.prod(full["shape"])):
                raise ValueError(f"{side} needs one number, or one for each element")
            full[side] = [None if bound in (np.inf, -np.inf) else bound for bound in bounds]
    return full
