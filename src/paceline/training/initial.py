"""The policy that a run starts from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.acting.policy import Policy, sampler_for
from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms import family_of
from paceline.data.model_spec import BUILT_IN_MODELS, EPSILON_GREEDY, OWN_MODEL, ModelSpec
from paceline.errors import OptionError
from paceline.runs.folder import INITIAL_POLICY
from paceline.runs.policies import load
from paceline.runtime.paths import user_path
from paceline.training.options import Options


def read_initial(options: Options) -> tuple[Policy, str]:
    """The policy of `init_from`, and how config.toml will name it."""
    given = options.init_from
    if isinstance(given, Policy):
        return given, INITIAL_POLICY  # the run's own copy
    if not (isinstance(given, str) or hasattr(given, "__fspath__")):
        raise OptionError(
            f"init_from takes a run folder, a policy file or a Policy, not {given!r}."
        )
    model = options.model if "model" in options.model_fields_set else None
    return load(given, model=model), str(user_path(given).absolute())


def model_options(policy: Policy) -> dict[str, Any]:
    """The options that made its model."""
    policies = policy._file.policies.values()
    spec = next(iter(policies)).spec
    options: dict[str, Any] = {
        "hidden": spec.hidden,
        "activation": spec.activation,
        "layer_norm": spec.layer_norm,
    }
    for own in policies:
        columns = own.spec.observations.continuous_columns() & own.spec.plain_features
        if columns.any():
            options["normalize_obs"] = bool(np.isfinite(own.weights.scaling.limit[columns]).all())
    if spec.model != OWN_MODEL and any(own.spec.images for own in policies):
        options["normalize_images"] = any(own.spec.normalize_images for own in policies)
    if spec.family == EPSILON_GREEDY and any(own.spec.actions.width > 1 for own in policies):
        options["joint_choices"] = all(
            own.spec.with_joint_choices().distribution == own.spec.distribution for own in policies
        )
    model = spec.factory if callable(spec.factory) else str(spec.factory or spec.model)
    return options | {"model": model}


def fit_initial(policy: Policy, specs: Mapping[str, ModelSpec], options: Options) -> PolicyFile:
    """Its weights for each of a new run's policies. Refuses one that does not fit."""
    old, new = (next(iter(own.values())) for own in (policy._specs, specs))
    if old.family != new.family:
        raise OptionError(
            f"init_from is a policy for {family_of(old)}, and this run needs one for "
            f"{family_of(new)}. Set algo to {family_of(old)}; or make one from it with "
            f"paceline.imitate(policy, env, algo={family_of(new)!r}), and start from that."
        )
    for name, theirs in model_options(policy).items():
        ours = getattr(options, name)
        own_models = name == "model" and all(spec.factory for spec in specs.values())
        if ours != theirs and not (own_models and theirs not in BUILT_IN_MODELS):
            raise OptionError(
                f"init_from has {name} {theirs}, and this run {ours}. Leave {name} out, or copy "
                "the policy into another model with paceline.imitate."
            )
    fitted = {name: _fit(policy, spec) for name, spec in specs.items()}
    return PolicyFile(fitted, options.max_episode_steps)


def _fit(policy: Policy, spec: ModelSpec) -> PolicyState:
    seen = spec.observations.space
    old = policy._fitted(spec.agents[0], seen, spec.actions.space, "this run")
    paths = ([part.leaf.path for part in own.observations.parts] for own in (old.spec, spec))
    if next(paths) != next(paths) or old.spec.observations.pixels != spec.observations.pixels:
        raise OptionError(
            f"init_from reads {old.spec.observations.space}, and this run has {seen}. Give the "
            "keys the same order and types, or copy the policy with paceline.imitate."
        )
    weights = replace(old.weights, version=0)
    if spec.is_mlp and old.spec.state_size != spec.state_size:  # the critic starts anew
        weights = replace(
            weights, parameters=weights.parameters[spec.layers.actor], value_scale=None
        )
    fitted = PolicyState(spec, weights, old.masked)
    sampler_for(fitted)  # which checks the number of parameters
    return fitted
