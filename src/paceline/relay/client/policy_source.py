"""The policies that an agent plays: its server's, or else the one in its cache."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.acting.policy_file import PolicyState
from paceline.acting.sampler import Sampler
from paceline.data.model_spec import ModelSpec
from paceline.data.steps import StepTable
from paceline.data.storage import PathLike
from paceline.data.weights import Weights
from paceline.engines.models import read_spec
from paceline.errors import MALFORMED, EnvError, FileError, PacelineError
from paceline.relay.canary import Lineup
from paceline.relay.client.cache import PolicyCache
from paceline.relay.samplers import sampler_factory
from paceline.relay.throttle import Throttle
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_weights
from paceline.wire.protocol import FragmentConfig, RelayError

log = logging.getLogger("paceline.agent")

_SPACES = ("observation_space", "action_space")
_SECONDS_BETWEEN_WRITES = 1.0  # limits writes of the cache when every update is released


class PolicySource:
    """An agent's current policies, and their cache.

    Only the uploader's thread changes the policies. Once `ready` is true, other threads may read
    `lineup` and `config`, and call `fits`.
    """

    lineup: Lineup
    config: FragmentConfig

    def __init__(
        self, cache: PathLike | None, greeting: pb.JoinRequest, *, frozen: bool, trusted: bool
    ) -> None:
        """`trusted` says that the policy's spaces need no check against the program's steps."""
        self.ready, self._frozen = False, frozen
        self.trusted, self._refused_a_step = trusted, False
        self._cache = None if cache is None else PolicyCache(cache)
        self._unsaved, self._saved_at, self._warn = False, -math.inf, Throttle(log.warning)
        if self._cache and self._cache.path.exists():
            try:
                self._adopt(_checked(self._cache.read(), greeting))
            except PacelineError as error:
                self._cache.reject(error)

    @property
    def trained_run(self) -> str:
        """The id of the run that trained the released policy, or "" if that is still random."""
        if self.ready and (self.lineup.released.version > 0 or not self._joined.from_scratch):
            return self._joined.run
        return ""

    @property
    def misfit(self) -> bool:
        """Whether the program has given observations, and none has fitted the policy's spaces."""
        return self._refused_a_step and not self.trusted

    def fits(self, obs: Any, mask: Any) -> bool:
        """Whether the policy should take this step, and not the fallback.

        Once one step has fitted, this is always true: a later misfit is a bug, and should raise.
        """
        if not self.trusted:
            try:
                StepTable(self._spec, 1).write(0, obs, mask)
                self.trusted = True
            except EnvError as error:
                self._refused_a_step = True
                self._warn(
                    "misfit",
                    f"The policy has other spaces than this program, so the fallback acts. {error}",
                )
        return self.trusted

    def join(self, reply: pb.JoinReply, *, in_use: bool) -> None:
        """Adopt a server's policies. If episodes are `in_use`, the layout of a step must stay."""
        spec = _spec_of(reply)
        same_spaces = self.ready and all(
            self._spec.describe()[key] == spec.describe()[key] for key in _SPACES
        )
        if self.ready and in_use and not (same_spaces and spec.step_type == self._spec.step_type):
            raise RelayError("It now trains other spaces or another model. Make a new Agent.")
        if self.trained_run not in ("", reply.run):
            if same_spaces and reply.from_scratch:
                self._object_to_fresh_start(reply.run)
            log.warning(
                "The server is on another folder than the one of this agent's policy. Its policy "
                "replaces version %d.",
                self.lineup.released.version,
            )
        self._adopt(reply)
        self._unsaved = True
        self.save(at_once=True)

    def update(self, reply: pb.ExchangeReply) -> None:
        self._take(reply, self.lineup.samplers)
        if reply.HasField("weights"):
            self._unsaved = True
            self.save(at_once=reply.HasField("canary"))

    def stop_canary(self) -> None:
        """Stop giving new episodes to canary policies, since no server is there to judge them."""
        if self.ready:
            self.lineup = self.lineup.without_canary()

    def save(self, *, at_once: bool = False) -> None:
        due = at_once or time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_WRITES
        if self._cache and self._unsaved and due:
            self._saved_at = time.monotonic()
            try:
                self._cache.write(self._joined, self._released)
                self._unsaved = False
            except FileError as error:
                self._warn("cache", f"The cache is out of date. {error}")

    def _object_to_fresh_start(self, run: str) -> None:
        """Refuse to swap a trained policy for a random one, unless the user deleted the cache."""
        news = "has started from scratch, on another folder than the one of this agent's policy."
        way_back = "To go on from that policy, start the server with its old folder as `out`"
        if not self._cache:
            raise RelayError(f"It {news} {way_back}. To accept the new one, make a new Agent.")
        self.save(at_once=True)
        if self._unsaved or not self._cache.makes_way_for(run):
            raise RelayError(
                f"It {news} {way_back}, or on a new one with init_from={str(self._cache.path)!r}. "
                "To accept the new one, delete that file."
            )

    def _adopt(self, reply: pb.JoinReply) -> None:
        self._spec = _spec_of(reply)
        self._make_sampler = sampler_factory(self._spec, reply.graph, reply.noise_exponent)
        self._sampler_of(reply.weights).warm_up()
        self.config = FragmentConfig._make(getattr(reply.terms, n) for n in FragmentConfig._fields)
        self._joined = pb.JoinReply()
        self._joined.CopyFrom(reply)
        self._joined.ClearField("weights")
        self._joined.ClearField("canary")
        self._take(reply, ())
        self.ready = True

    def _take(self, reply: pb.JoinReply | pb.ExchangeReply, held: tuple[Sampler, ...]) -> None:
        canary = pb.Canary() if self._frozen else reply.canary
        samplers = [*held, *map(self._sampler_of, canary.weights)]
        if reply.HasField("weights"):
            self._released = self._checked_policy(reply.weights)
            samplers.append(self._make_sampler(self._released.weights))
        with _reading_policy():
            self.lineup = Lineup.of(self._released.weights.version, canary, samplers)

    def _sampler_of(self, message: pb.Weights) -> Sampler:
        return self._make_sampler(self._checked_policy(message).weights)

    def _checked_policy(self, message: pb.Weights) -> PolicyState:
        with _reading_policy():
            policy = PolicyState(self._spec, Weights.rebuild(decode_weights(message)), masked=False)
            policy.check()
        return policy


def _spec_of(reply: pb.JoinReply) -> ModelSpec:
    with _reading_policy():
        if not 0 <= reply.noise_exponent <= 2:
            raise ValueError(f"its noise has the exponent {reply.noise_exponent}")
        return read_spec(json.loads(reply.blueprint))


def _checked(cached: pb.JoinReply, greeting: pb.JoinRequest) -> pb.JoinReply:
    """Check that a cached policy has the name and spaces that the agent asks for."""
    with _reading_policy():
        spec = json.loads(cached.blueprint)
        if greeting.policy not in ("", cached.policy, *spec["agents"]):
            raise RelayError(f"It holds the policy {cached.policy!r}, not {greeting.policy!r}.")
        for key in _SPACES:
            wanted = getattr(greeting, key)
            if wanted and json.loads(wanted) != spec[key]:
                raise RelayError(f"Its policy has another {key}.")
    return cached


@contextmanager
def _reading_policy() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise RelayError(
            f"The server's policy cannot be read ({error}). Use the same release of Paceline at "
            "both ends."
        ) from None
