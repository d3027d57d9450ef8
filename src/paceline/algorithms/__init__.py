"""The learning algorithms. Each algorithm has a file of its own, and two entries here: its name in
ALGORITHMS, and its options among the bases of AlgorithmOptions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from paceline.algorithms.bandit import Bandit
from paceline.algorithms.base import BaseAlgorithm, Learner, LearnerSetup
from paceline.algorithms.dqn import Dqn, DqnOptions
from paceline.algorithms.ppo import Algorithm, Mappo
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.reinforce import Reinforce, Vpg
from paceline.algorithms.sac import Sac, SacOptions
from paceline.data.model_spec import ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines import make_engine
from paceline.engines.distributions import DISTRIBUTIONS, distribution_of
from paceline.engines.interface import Engine
from paceline.errors import OptionError, did_you_mean
from paceline.options import CommonOptions, option
from paceline.runtime.imports import Reference

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "ppo": Algorithm,
    "ippo": Algorithm,  # independent PPO: each agent's steps form their own trajectories
    "mappo": Mappo,
    "reinforce": Reinforce,
    "vpg": Vpg,
    "sac": Sac,
    "dqn": Dqn,
    "bandit": Bandit,
}


class AlgorithmChoice(CommonOptions):
    """The algorithm"""

    algo: Any = option("ppo", f"{', '.join(ALGORITHMS)}, or your own as module:name", chosen=True)


class AlgorithmOptions(DqnOptions, SacOptions, PpoOptions, AlgorithmChoice):
    """The options of all the algorithms in the table."""


def unused_options(algorithm: BaseAlgorithm | type[BaseAlgorithm]) -> set[str]:
    """Return the options that `algorithm` refuses: those of other algorithms, and its `unused`."""
    used = {*algorithm.options.model_fields, *AlgorithmChoice.model_fields}
    return (AlgorithmOptions.model_fields.keys() - used) | set(algorithm.unused)


def family_of(spec: ModelSpec) -> str:
    """Return the name of the first algorithm that trains policies with this distribution."""
    for distribution in distribution_of(spec).__mro__:
        for name, algorithm in ALGORITHMS.items():
            if distribution is DISTRIBUTIONS[algorithm.action_distribution]:
                return name
    return ""


def find_algorithm(algo: object) -> BaseAlgorithm:
    algorithm = look_up_algorithm(algo)
    return algorithm() if isinstance(algorithm, type) else algorithm


def look_up_algorithm(algo: object) -> BaseAlgorithm | type[BaseAlgorithm]:
    """Resolve a built-in name or `module:name`. A class or an instance is returned as it is."""
    algorithm = algo
    if isinstance(algo, str):
        algorithm = Reference.parse(algo).load() if ":" in algo else ALGORITHMS.get(algo.lower())
        if algorithm is None:
            raise OptionError(
                f"There is no algo {algo!r}.{did_you_mean(algo, ALGORITHMS)} Choose from "
                f"{', '.join(ALGORITHMS)}, or name your own as module:name."
            )
    if isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm):
        return algorithm
    if not isinstance(algorithm, BaseAlgorithm):
        raise OptionError(f"The algo {algo!r} does not derive from paceline.Algorithm.")
    return algorithm


@contextmanager
def open_learners(
    specs: Mapping[str, ModelSpec],
    algorithm: BaseAlgorithm,
    options: CommonOptions,
    seed: int,
    initial: Mapping[str, Weights] | None = None,
    wrap: Callable[[str, Engine], Engine] = lambda policy, engine: engine,
) -> Iterator[dict[str, Learner]]:
    """Make a learner for each policy, each on a new engine, which `wrap` may replace."""
    with ExitStack() as engines:
        learners = {}
        for index, (name, spec) in enumerate(specs.items()):
            policy_seed = derive_seed(seed, Stream.WEIGHTS, index)
            engine = engines.enter_context(closing(make_engine(spec, options, policy_seed)))
            start = initial[name] if initial else None
            setup = LearnerSetup(spec, wrap(name, engine), policy_seed, start)
            learners[name] = algorithm.make_learner(options, setup)
            if options.log_std_init is not None:
                engine.networks.write("log_std", options.log_std_init)
        yield learners
