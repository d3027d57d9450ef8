"""The half that learns. Each algorithm has a file, and an entry in the table here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from paceline.algorithms.base import BaseAlgorithm, Learner
from paceline.algorithms.dqn import Dqn, DqnOptions
from paceline.algorithms.ppo import Algorithm, Mappo
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.reinforce import Reinforce, Vpg
from paceline.algorithms.sac import Sac, SacOptions
from paceline.data.model_spec import ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines import make_engine
from paceline.engines.base import Engine
from paceline.errors import OptionError, did_you_mean
from paceline.options import EngineOptions, OptionGroup, option
from paceline.runtime.imports import Reference

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "ppo": Algorithm,
    "ippo": Algorithm,  # PPO, on rows that are agents
    "mappo": Mappo,
    "reinforce": Reinforce,
    "vpg": Vpg,
    "sac": Sac,
    "dqn": Dqn,
}


class AlgorithmChoice(OptionGroup):
    """The algorithm"""

    algo: Any = option("ppo", f"{', '.join(ALGORITHMS)}, or your own as module:name", chosen=True)


class AlgorithmOptions(DqnOptions, SacOptions, PpoOptions, AlgorithmChoice):
    """The options of all the algorithms in the table."""


def unused_options(algorithm: BaseAlgorithm | type[BaseAlgorithm]) -> set[str]:
    """Those that mean nothing to it: the other algorithms', and its own `unused`."""
    used = {*algorithm.options.model_fields, *AlgorithmChoice.model_fields}
    return (AlgorithmOptions.model_fields.keys() - used) | set(algorithm.unused)


def family_of(spec: ModelSpec) -> str:
    """The first algorithm that trains policies like this one."""
    kinds = ALGORITHMS.items()
    return next((name for name, own in kinds if own.action_distribution == spec.family), "")


def find_algorithm(algo: object) -> BaseAlgorithm:
    found = look_up_algorithm(algo)
    return found() if isinstance(found, type) else found


def look_up_algorithm(algo: object) -> BaseAlgorithm | type[BaseAlgorithm]:
    """From a built-in name, `module:name`, a class or an instance."""
    found = algo
    if isinstance(algo, str):
        found = Reference.parse(algo).load() if ":" in algo else ALGORITHMS.get(algo.lower())
        if found is None:
            raise OptionError(
                f"There is no algo {algo!r}.{did_you_mean(algo, ALGORITHMS)} Choose from "
                f"{', '.join(ALGORITHMS)}, or name your own as module:name."
            )
    if isinstance(found, type) and issubclass(found, BaseAlgorithm):
        return found
    if not isinstance(found, BaseAlgorithm):
        raise OptionError(f"The algo {algo!r} does not derive from paceline.Algorithm.")
    return found


@contextmanager
def open_learners(
    specs: Mapping[str, ModelSpec],
    algorithm: BaseAlgorithm,
    options: EngineOptions,
    seed: int,
    initial: Mapping[str, Weights] | None = None,
    wrap: Callable[[str, Engine], Engine] = lambda policy, engine: engine,
) -> Iterator[dict[str, Learner]]:
    """A new learner for each policy, on an engine of its own."""
    with ExitStack() as engines:
        learners = {}
        for index, (name, spec) in enumerate(specs.items()):
            own_seed = derive_seed(seed, Stream.WEIGHTS, index)
            engine = engines.enter_context(closing(make_engine(spec, options, own_seed)))
            start = initial[name] if initial else None
            learners[name] = algorithm.make_learner(
                spec, options, wrap(name, engine), own_seed, start
            )
            if options.log_std_init is not None:
                engine.clip_log_std(options.log_std_init, options.log_std_init)
        yield learners
