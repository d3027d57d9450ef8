"""Reading the policy that `init_from` names, and fitting it to a new run."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from paceline.acting.policy import Policy, file_of
from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms import ALGORITHMS, family_of
from paceline.data.model_spec import BUILT_IN_MODELS, OWN_MODEL, ModelSpec
from paceline.data.spaces.fit import spaces_to_keep
from paceline.engines.epsilon_greedy import with_joint_choices
from paceline.envs.policy_mapping import PolicySpaces
from paceline.errors import OptionError
from paceline.options import SHAPE_OPTIONS
from paceline.runs.folder import INITIAL_POLICY
from paceline.runs.policies import read_policy
from paceline.runtime.paths import user_path
from paceline.training.options import Options

OptionsT = TypeVar("OptionsT", bound=Options)


def read_initial(options: Options) -> tuple[PolicyFile, str]:
    """The policy of `init_from`, and the path that config.toml will give for it."""
    source = options.init_from
    if isinstance(source, Policy):
        return file_of(source), INITIAL_POLICY  # an object has no path; use the run's own copy
    if not isinstance(source, str | os.PathLike):
        raise OptionError(
            f"init_from takes a run folder, a policy file or a Policy, not {source!r}."
        )
    model = options.model if "model" in options.model_fields_set else None
    return read_policy(source, model), str(user_path(source).absolute())


def with_algo_of_initial(options: OptionsT) -> OptionsT:
    """Unless the user names an `algo`, a policy of sac, dqn or bandit goes on under the same."""
    if options.init_from is None or "algo" in options.model_fields_set:
        return options
    family = family_of(next(iter(read_initial(options)[0].specs.values())))
    return options.with_values(algo=family) if ALGORITHMS[family].replays else options


def model_options(file: PolicyFile) -> dict[str, Any]:
    """Work out, from a trained policy, the options that its model was built with."""
    specs = list(file.specs.values())
    first = specs[0]
    options = {name: getattr(first, name) for name in SHAPE_OPTIONS}
    for policy in file.policies.values():
        columns = policy.spec.standardized_features
        if columns.any():  # only features that are standardised have a finite limit
            limits = policy.weights.scaling.limit[columns]
            options["normalize_obs"] = bool(np.isfinite(limits).all())
    if first.model != OWN_MODEL and any(spec.images for spec in specs):
        options["normalize_images"] = any(spec.normalize_images for spec in specs)
    if first.outputs_values and any(spec.actions.width > 1 for spec in specs):
        options["joint_choices"] = all(with_joint_choices(spec) is spec for spec in specs)
    model = first.factory if callable(first.factory) else str(first.factory or first.model)
    return options | {"model": model}


def keep_spaces(file: PolicyFile, policies: Mapping[str, PolicySpaces]) -> dict[str, PolicySpaces]:
    """A run's spaces, with what a policy from a table must keep: names, and its actions' range."""
    kept = dict(policies)
    for name, (agents, observations, actions) in policies.items():
        old = file.policy_of(agents[0]).spec
        if not old.misfit(observations, actions):  # `fit_initial` explains any misfit
            trained = (old.observations.space, old.actions.space)
            kept[name] = PolicySpaces(agents, *spaces_to_keep(trained, (observations, actions)))
    return kept


def fit_initial(file: PolicyFile, specs: Mapping[str, ModelSpec], options: Options) -> PolicyFile:
    """Take the first weights of each of a new run's policies from `file`, if they fit the run."""
    old, new = next(iter(file.specs.values())), next(iter(specs.values()))
    if family_of(old) != family_of(new):
        raise OptionError(
            f"init_from is a policy for {family_of(old)}, and this run needs one for "
            f"{family_of(new)}. Set algo to {family_of(old)}; or make one from it with "
            f"paceline.imitate(policy, env, algo={family_of(new)!r}), and start from that."
        )
    for name, old_value in model_options(file).items():
        if name == "model" and new.factory and old_value not in BUILT_IN_MODELS:
            continue  # a custom model may be the same one under another name
        if (new_value := getattr(options, name)) != old_value:
            raise OptionError(
                f"init_from has {name} {old_value}, and this run {new_value}. Leave {name} out, or "
                "copy the policy into another model with paceline.imitate."
            )
    fitted = {name: _fit(file, spec) for name, spec in specs.items()}
    return PolicyFile(fitted, options.max_episode_steps, file.seen)


def _fit(file: PolicyFile, spec: ModelSpec) -> PolicyState:
    old = file.fitted(spec.agents[0], spec.observations.space, spec.actions.space, "this run")
    layouts = (old.spec.observations, spec.observations)
    old_paths, new_paths = ([part.leaf.path for part in layout.parts] for layout in layouts)
    if old_paths != new_paths or old.spec.observations.pixels != spec.observations.pixels:
        raise OptionError(
            f"init_from reads {layouts[0].space}, and this run has {layouts[1].space}. Give the "
            "keys the same order and types, or copy the policy with paceline.imitate."
        )
    weights = replace(old.weights, version=0)
    if file.seen and family_of(spec) != "bandit":
        # Values from a log are untested, so falling short of them is no sign of a changed task.
        weights = replace(weights, value_scale=None)
    # If the size of the global state has changed, a built-in critic is initialised anew.
    if old.spec.state_size != spec.state_size and not spec.factory:
        if not spec.is_mlp:
            raise OptionError(
                f"The critic of init_from reads a global state of size {old.spec.state_size}, and "
                f"this run's of size {spec.state_size}. Only mlp and grid can start their critic "
                "anew. Use the algo and the agents that init_from was trained with."
            )
        weights = replace(
            weights, parameters=weights.parameters[spec.layers.actor], value_scale=None
        )
    fitted = PolicyState(spec, weights, old.masked)
    fitted.make_sampler()  # raises if a user's own model has another number of parameters
    return fitted
