"""What actors are told when they start."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from paceline.acting.players import Opponents, spec_for_players
from paceline.acting.sampler import Sampler
from paceline.data.experience import ActorState
from paceline.data.growing_rollouts import grown_length
from paceline.data.model_spec import ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.envs import Task
from paceline.envs.calls import EnvCall


@dataclass(frozen=True)
class ActorConfig:
    """The settings that all the actors of a run share."""

    task: Task
    specs: dict[str, ModelSpec]
    seed: int
    num_envs: int
    rollout_len: int
    episodes: int | None = None  # whole episodes for each update, in place of `rollout_len` steps
    engine: str = "fused"
    device: str = "cpu"
    noise_exponent: float = 0.0
    opponents: Opponents = field(default_factory=dict)
    past_selves: float = 0.0  # the share of games that are played against earlier snapshots
    evaluation: bool = False  # if so, environments get seeds that training never uses
    rollouts_grow: bool = False  # if so, the first rollouts are shorter than `rollout_len`

    @property
    def in_one_kernel(self) -> bool:
        """Whether a whole rollout can run in the compiled kernel of rollout.py."""
        plain = all(spec.is_mlp for spec in self.specs.values()) and not self.episodes
        return self.task.compiled and self.engine == "fused" and plain

    @cached_property
    def opponent_specs(self) -> dict[str, ModelSpec]:
        """An actor treats each opponent as one more policy, whose steps are not trained on."""
        spaces = self.task.spaces
        return {f"opponent {a}": spec_for_players(a, *spaces[a]) for a in self.opponents}

    def rounds(self, weights: Mapping[str, Weights]) -> int:
        """How many steps each environment takes in a rollout with these weights."""
        if not self.rollouts_grow or any(latest.full_rollouts for latest in weights.values()):
            return self.rollout_len
        version = max(latest.version for latest in weights.values())
        return grown_length(self.rollout_len, self.num_envs, version)

    def make_samplers(self) -> dict[str, Sampler]:
        """A sampler for each policy, with its kernels loaded and no weights yet."""
        samplers = {}
        for name, spec in self.specs.items():
            network = make_network(spec, self.engine, self.device)
            samplers[name] = Sampler(spec, network, noise_exponent=self.noise_exponent)
            samplers[name].warm_up()
        return samplers

    def seed_of_env(self, copy: int, update: int = 0, restarts: int = 0) -> int:
        """The seed of one copy of the environment. Seeds are consecutive, so that no two copies
        share one, and below 2**31, so that any generator takes them."""
        if self.evaluation:
            return 3 * 2**29 + derive_seed(self.seed, Stream.EVALUATION) % 2**28 + copy
        return derive_seed(self.seed, Stream.ENVIRONMENT, update, restarts) % 2**30 + copy


@dataclass(frozen=True)
class ActorStart:
    """Which copies of the environment one actor steps, and the state that they begin in."""

    copies: range  # numbered across all actors
    state: ActorState | None = None  # from a checkpoint or from an actor that was lost
    # The next three go into the seeds, so that new episodes differ from all earlier ones.
    update: int = 0
    restarts: int = 0  # how often the actor's process has restarted since the last resume
    reseeds: int = 0  # how often this update was resumed without replaying its open episodes
    calls: tuple[EnvCall, ...] = ()  # every `call_envs` so far, which new environments must repeat

    @property
    def attempt(self) -> int:
        """`restarts` and `reseeds` packed into one number. Only attempt 0 replays open episodes."""
        return self.restarts + (self.reseeds << 32)

    def split(self, actors: int) -> list["ActorStart"]:
        bounds = (i * len(self.copies) // actors for i in range(actors + 1))
        shares = itertools.starmap(slice, itertools.pairwise(bounds))
        return [
            replace(self, copies=self.copies[share], state=self.state and self.state.select(share))
            for share in shares
        ]
