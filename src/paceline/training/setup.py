"""Resolving a run: choosing its defaults, models and engine from the spaces and the options."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from paceline.acting.policy_file import PolicyFile
from paceline.algorithms import ALGORITHMS, find_algorithm
from paceline.algorithms.base import BaseAlgorithm, TaskTraits
from paceline.data.model_spec import (
    BUILT_IN_MODELS,
    CANDIDATES_MODEL,
    GRID_MODEL,
    ModelSpec,
    observation_layout,
)
from paceline.data.replay_buffer import slot_type
from paceline.data.sample_batch import SampleBatch
from paceline.data.seen_episodes import SeenEpisodes
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.candidates import offers_candidates
from paceline.data.spaces.grids import cells_of_choices, suits_convolutions
from paceline.engines import check_device, complete_spec
from paceline.engines.epsilon_greedy import with_joint_choices
from paceline.engines.kernels.target import TARGET
from paceline.engines.models import USUAL_FILTERS, make_spec
from paceline.envs.policy_mapping import PolicySpaces
from paceline.envs.running_statistics import explain_normalizers
from paceline.envs.task import Kind, Task
from paceline.errors import EnvError, OptionError, require
from paceline.evaluation.periodic import Evaluator
from paceline.logs import replayed_steps
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import fingerprint
from paceline.training.initial import fit_initial, keep_spaces, model_options, read_initial
from paceline.training.kept_inputs import EarlierRun, name_of_log
from paceline.training.memory import check_memory
from paceline.training.options import Options

OptionsT = TypeVar("OptionsT", bound=Options)
OptionsT_co = TypeVar("OptionsT_co", bound=Options, covariant=True)


@dataclass(frozen=True)
class ResolvedRun(Generic[OptionsT_co]):
    """A run whose defaults, engine and models are chosen. Nothing has been written to disk yet."""

    specs: dict[str, ModelSpec]
    options: OptionsT_co
    algorithm: BaseAlgorithm
    method: str  # the algorithm and the engine, in words for the console
    initial: PolicyFile | None  # the weights of `init_from`; None if a checkpoint replaces them
    evaluator: Evaluator | None
    recorded: dict[str, SampleBatch]  # the steps of `replay_from`, until the learners take them
    lr_followers: list[str]  # the learning rates that default to `lr`, and so change with it
    opponent_files: dict[str, PolicyFile] = field(default_factory=dict)  # by their paths
    # False if the training returns are not the policy's, as in imitation. They then neither choose
    # the best policy nor cause warnings.
    judge_returns: bool = True
    seen: SeenEpisodes | None = None  # the episodes of a log that the policy has learned from


def resolve(
    policies: Mapping[str, PolicySpaces],
    algorithm: BaseAlgorithm,
    options: OptionsT,
    task: Task | None,
    *,
    fresh: bool = True,
    earlier: EarlierRun | None = None,
) -> ResolvedRun[OptionsT]:
    """Fill in the options that the user left out, and refuse a run that could not work.

    Defaults come first from the policy of `init_from`, then from the algorithm, then from the task.
    `task` is the environment, if the run has one. A run is `fresh` until it has a checkpoint.
    """
    if options.ray_address is None or options.learners == 1:  # else the device is on the cluster
        check_device(options.device)
    algo = options.algo if isinstance(options.algo, str) else type(algorithm).__name__
    unused = options.unused() | (set(algorithm.unused) - algorithm.own_options.keys())
    if refused := sorted(options.model_fields_set & unused):
        raise OptionError(
            f"{algo} has no use for {', '.join(refused)}. Leave {'them' if refused[1:] else 'it'} "
            "out, or choose another algo."
        )
    if task and task.normalizers and fresh:
        raise EnvError(explain_normalizers(task.source.name, task.normalizers))
    state_size = task.global_state.size if task and task.global_state else 0
    if algorithm.central_critic and not state_size:
        raise OptionError(
            "A central critic, as in mappo, needs a PettingZoo environment that Paceline steps "
            "itself: a single agent has no global state, and remote agents send none. Use algo ppo."
        )

    start, earlier = None, earlier or EarlierRun()
    if options.init_from is not None and fresh:
        start, origin = read_initial(options)
        options = options.with_values(init_from=origin).with_defaults(**model_options(start))
    if first_policy := start or earlier.initial(options.model):
        policies = keep_spaces(first_policy, policies)
    declared = type(options).parse_exactly(algorithm.defaults)
    options = options.with_defaults(**declared.explicit_values())
    options = options.with_defaults(model=_default_model(policies))
    if options.model == GRID_MODEL:
        options = options.with_defaults(filters=USUAL_FILTERS)
    traits = _traits(policies, task.kind if task else Kind.SCALAR, options)
    lr_followers = earlier.lr_followers or _lr_followers(options, algorithm, traits)
    options = options.with_defaults(**algorithm.task_defaults(options, traits))
    algorithm.check_options(options)

    distribution, critics = algorithm.action_distribution, algorithm.critics
    specs = {
        name: make_spec(*spaces, options, state_size, distribution, critics)
        for name, spaces in policies.items()
    }
    if options.joint_choices:
        specs = {name: with_joint_choices(spec) for name, spec in specs.items()}
    specs = {name: complete_spec(spec) for name, spec in specs.items()}
    engine, reason = _choose_engine(options, algorithm, all(s.fusable for s in specs.values()))
    options = options.with_values(engine=engine)
    check_memory(specs.values(), options, algorithm)
    for spec in specs.values():
        algorithm.check_model(spec)

    initial = fit_initial(start, specs, options) if start else None
    evaluator = Evaluator(options, specs, task) if options.eval_every else None
    if evaluator and options.eval_env is not None:
        options = options.with_values(eval_env=evaluator.env)
    evaluates = evaluator or options.baseline is not None
    if not evaluates and fresh and (options.eval_env is not None or options.eval_env_kwargs):
        raise OptionError(
            "eval_env and eval_env_kwargs have no effect without eval_every or baseline."
        )
    recorded = {}
    if (source := options.replay_from) is not None:
        if algorithm.replays and fresh:
            recorded = earlier.recorded(specs) or replayed_steps(source, specs, options.buffer_size)
        options = options.with_values(replay_from=name_of_log(source))
    method = f"{algo} on the {engine} engine ({reason})"
    seen = start.seen if start else None
    return ResolvedRun(
        specs, options, algorithm, method, initial, evaluator, recorded, lr_followers, seen=seen
    )


def is_same_algorithm(stored: ConfigFile, algo: object) -> bool:
    """Whether `algo` is the algorithm that a run was trained with.

    The two are compared by their code if the stored one still loads, and otherwise by class name.
    """
    algo_class = type(find_algorithm(algo))
    if "algo" in stored.values:
        with suppress(OptionError):  # its file may have moved
            stored_class = type(find_algorithm(stored.values["algo"]))
            return fingerprint(stored_class) == fingerprint(algo_class)
    if (name := stored.name_of("algo")) is None:
        return not (isinstance(algo, str) and algo_class in ALGORITHMS.values())
    stored_name = name.removesuffix("(...)").rpartition(".")[2]
    return stored_name in (algo_class.__name__, str(algo).rpartition(":")[2])


def _default_model(policies: Mapping[str, PolicySpaces]) -> str:
    pairs = [(policy.observations, policy.actions) for policy in policies.values()]
    if all(offers_candidates(*pair) for pair in pairs):
        return CANDIDATES_MODEL
    if all(suits_convolutions(observation_layout(*pair, GRID_MODEL)) for pair in pairs):
        return GRID_MODEL
    return "cnn" if any(observation_layout(*pair, "cnn").pixels for pair in pairs) else "mlp"


def _lr_followers(options: Options, algorithm: BaseAlgorithm, traits: TaskTraits) -> list[str]:
    """["vf_lr"] if the user left the critic's rate out and the algorithm defaults it to `lr`."""
    if "vf_lr" in options.model_fields_set:
        return []
    probe = options.with_values(lr=0.123)  # a rate that is no algorithm's default
    return ["vf_lr"] if algorithm.task_defaults(probe, traits).get("vf_lr") == probe.lr else []


def _traits(policies: Mapping[str, PolicySpaces], kind: Kind, options: Options) -> TaskTraits:
    layouts = [
        (observation_layout(p.observations, p.actions, "mlp"), ActionLayout(p.actions))
        for p in policies.values()
    ]
    return TaskTraits(
        kind,
        max(actions.gaussians for _, actions in layouts),
        options.model,
        max(observations.features + actions.width for observations, actions in layouts),
        sum(slot_type(observations, actions).itemsize for observations, actions in layouts),
        options.model == GRID_MODEL
        and all(cells_of_choices(seen, actions.logits) is not None for seen, actions in layouts),
    )


def _choose_engine(options: Options, algorithm: BaseAlgorithm, fusable: bool) -> tuple[str, str]:
    """The name of the engine to use, and the reason for that choice in words."""
    needs_torch = None
    if not fusable:
        needs_torch = f"the {options.model if options.model in BUILT_IN_MODELS else 'given'} model"
        if options.model == "lstm":
            needs_torch += " on images"
    elif not algorithm.has_fused_loss():
        needs_torch = "the algorithm's own loss"
    elif options.device != "cpu":
        needs_torch = f"the device {options.device}"
    if options.engine == "fused" and needs_torch:
        raise OptionError(
            "The fused engine runs the models mlp, grid, lstm and candidates under a built-in loss "
            f"on a CPU, so not {needs_torch}. Leave engine at auto, or set it to torch."
        )
    if not needs_torch and options.engine != "torch":
        model = str(options.model).upper()
        return "fused", f"built-in {model} and loss on a CPU, {TARGET.name} tiles"
    require("torch", "torch", f"Training with {needs_torch or 'the torch engine'}")
    return "torch", f"needed for {needs_torch}" if needs_torch else "as asked"
