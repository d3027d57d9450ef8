"""The one set-up: from spaces, a kind of task and the user's options to a resolved run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from paceline.acting.policy_file import PolicyFile
from paceline.algorithms import ALGORITHMS, find_algorithm, open_learners
from paceline.algorithms.base import BaseAlgorithm, Learner, TaskTraits
from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.model_spec import BUILT_IN_MODELS, ModelSpec
from paceline.data.replay_buffer import slot_type
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.engines import check_device
from paceline.engines.kernels.target import TARGET
from paceline.engines.models import make_spec, with_layers
from paceline.envs.policy_mapping import PolicySpaces
from paceline.envs.running_statistics import explain_normalizers
from paceline.envs.task import Kind, Task
from paceline.errors import EnvError, OptionError, require
from paceline.evaluation.periodic import Evaluator
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import fingerprint
from paceline.runs.recordings import RecordedEpisodes
from paceline.runtime.paths import user_path
from paceline.training.initial import fit_initial, model_options, read_initial
from paceline.training.kept_inputs import Earlier
from paceline.training.memory import check_memory
from paceline.training.options import Options

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)


@dataclass(frozen=True)
class ResolvedRun(Generic[OptionsT]):
    """A run whose defaults, engine and models are chosen. Making one writes nothing."""

    specs: dict[str, ModelSpec]
    options: OptionsT
    algorithm: BaseAlgorithm
    method: str  # the algorithm and the engine, in words
    initial: PolicyFile | None  # what it starts from, unless it has a checkpoint
    evaluator: Evaluator | None
    recorded: dict[str, SampleBatch] = field(default_factory=dict)  # until learners have taken it
    following: list[str] = field(default_factory=list)  # rates that go with a new `lr`

    @contextmanager
    def open_learners(self, device: str | None = None) -> Iterator[dict[str, Learner]]:
        options = self.options.model_copy(update={"device": device or self.options.device})
        initial = self.initial and {n: own.weights for n, own in self.initial.policies.items()}
        with open_learners(
            self.specs, self.algorithm, options, options.seed, initial or None
        ) as made:
            for name, learner in made.items():
                if name in self.recorded and isinstance(learner, ReplayLearner):
                    learner.remember(self.recorded.pop(name))
            yield made


def resolve(
    policies: Mapping[str, PolicySpaces],
    kind: Kind,
    algorithm: BaseAlgorithm,
    options: OptionsT,
    *,
    task: Task | None = None,
    fresh: bool = True,
    earlier: Earlier | None = None,
) -> ResolvedRun[OptionsT]:
    """The user's options win over those of `init_from`, then the algorithm's, then the task's.

    `task` is the environment, if there is one. A run is `fresh` unless it has a checkpoint.
    """
    if options.ray_address is None or options.learners == 1:  # else only the cluster needs it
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
    start = None
    if options.init_from is not None and fresh:
        start, origin = read_initial(options)
        options = options.model_copy(update={"init_from": origin}).with_defaults(
            **model_options(start)
        )
    declared = type(options).parse_exactly(algorithm.defaults)
    options = options.with_defaults(**{n: getattr(declared, n) for n in declared.model_fields_set})
    spaces = policies.values()
    has_images = any(ObservationLayout(own.observations, keep_images=True).pixels for own in spaces)
    options = options.with_defaults(model="cnn" if has_images else "mlp")
    traits = _traits(policies, kind, options)
    earlier = earlier or Earlier()
    following = earlier.following or _following_lr(options, algorithm, traits)
    options = options.with_defaults(**algorithm.task_defaults(options, traits))
    algorithm.check_options(options)

    distribution, critics = algorithm.action_distribution, algorithm.critics
    specs = {
        name: make_spec(*spaces, options, state_size, distribution, critics)
        for name, spaces in policies.items()
    }
    if options.joint_choices:
        specs = {name: spec.with_joint_choices() for name, spec in specs.items()}
    specs = {name: with_layers(spec) for name, spec in specs.items()}
    engine, reason = _choose_engine(options, algorithm, all(s.fusable for s in specs.values()))
    options = options.model_copy(update={"engine": engine})
    check_memory(specs.values(), options, algorithm)
    for spec in specs.values():
        algorithm.check_model(spec)
    initial = fit_initial(start, specs, options) if start else None
    evaluator = Evaluator(options, specs, task) if options.eval_every else None
    if evaluator and options.eval_env is not None:
        options = options.model_copy(update={"eval_env": evaluator.env})
    elif not evaluator and fresh and (options.eval_env is not None or options.eval_env_kwargs):
        raise OptionError("eval_env and eval_env_kwargs have no effect without eval_every.")
    recorded = {}
    if options.replay_from and algorithm.replays and fresh:
        source = user_path(options.replay_from)
        recorded = earlier.recorded(specs) or RecordedEpisodes(source).transitions(
            specs, options.buffer_size
        )
    method = f"{algo} on the {engine} engine ({reason})"
    return ResolvedRun(specs, options, algorithm, method, initial, evaluator, recorded, following)


def is_same_algorithm(stored: ConfigFile, algo: object) -> bool:
    """Whether it is the run's: by its code if that loads, and else by its class's name."""
    given = type(find_algorithm(algo))
    if "algo" in stored.values:
        with suppress(OptionError):  # its file may have moved
            return fingerprint(type(find_algorithm(stored.values["algo"]))) == fingerprint(given)
    if (name := stored.name_of("algo")) is None:
        return not (isinstance(algo, str) and given in ALGORITHMS.values())
    own_name = name.removesuffix("(...)").rpartition(".")[2]
    return own_name in (given.__name__, str(algo).rpartition(":")[2])


def _following_lr(options: Options, algorithm: BaseAlgorithm, traits: TaskTraits) -> list[str]:
    """The critic's rate, if it was not given and a given `lr` would be its default."""
    if "vf_lr" in options.model_fields_set:
        return []
    unusual = options.model_copy(update={"lr": 0.123})
    return ["vf_lr"] if algorithm.task_defaults(unusual, traits).get("vf_lr") == unusual.lr else []


def _traits(policies: Mapping[str, PolicySpaces], kind: Kind, options: Options) -> TaskTraits:
    layouts = [
        (ObservationLayout(p.observations), ActionLayout(p.actions)) for p in policies.values()
    ]
    return TaskTraits(
        kind,
        max(actions.gaussians for _, actions in layouts),
        options.model,
        options.steps,
        options.episodes_per_update,
        max(observations.features + actions.width for observations, actions in layouts),
        sum(slot_type(*own).itemsize for own in layouts),
    )


def _choose_engine(options: Options, algorithm: BaseAlgorithm, fusable: bool) -> tuple[str, str]:
    """The engine, and the reason for it."""
    needs_torch = None
    if not fusable:
        needs_torch = f"the {options.model if options.model in BUILT_IN_MODELS else 'given'} model"
        needs_torch += " on images" * (options.model == "lstm")
    elif not algorithm.has_fused_loss():
        needs_torch = "the algorithm's own loss"
    elif options.device != "cpu":
        needs_torch = f"the device {options.device}"
    if options.engine == "fused" and needs_torch:
        raise OptionError(
            f"The fused engine runs the built-in MLP, LSTM and losses on a CPU, so not "
            f"{needs_torch}. Leave engine at auto, or set it to torch."
        )
    if not needs_torch and options.engine != "torch":
        return (
            "fused",
            f"built-in {str(options.model).upper()} and loss on a CPU, {TARGET.name} tiles",
        )
    require("torch", "torch", f"Training with {needs_torch or 'the torch engine'}")
    return "torch", f"needed for {needs_torch}" if needs_torch else "as asked"
