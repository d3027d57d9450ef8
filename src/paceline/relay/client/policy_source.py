"""The policies that an agent plays: its server's, or else the one in its cache."""

import copy
import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.acting.policy_file import PolicyState
from paceline.acting.sampler import Sampler
from paceline.data.steps import StepTable
from paceline.data.storage import PathLike
from paceline.engines.models import read_spec
from paceline.errors import MALFORMED, EnvError, FileError, PacelineError
from paceline.relay.canary import Lineup
from paceline.relay.client.cache import PolicyCache
from paceline.relay.samplers import sampler_factory
from paceline.relay.throttle import Throttle
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import decode_weights
from paceline.wire.protocol import RelayError

log = logging.getLogger("paceline.agent")

_SPACES = ("observation_space", "action_space")
_SECONDS_BETWEEN_WRITES = 1.0  # limits writes of the cache when every update is released


@contextmanager
def _reading_policy() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise RelayError(
            f"The server's policy cannot be read ({error}). Use the same release of Paceline at "
            "both ends."
        ) from None


class PolicySource:
    """An agent's current policies, and their cache.

    Only the uploader's thread changes the policies. Once `ready` is true, other threads may read
    `lineup` and `terms`, and call `fits`.
    """

    lineup: Lineup
    terms: pb.Terms
    takes_decisions: bool  # whether the terms allow decisions by id

    def __init__(self, cache: PathLike | None, greeting: pb.JoinRequest, *, trusted: bool) -> None:
        """`trusted` says that the policy's spaces need no check against the program's steps."""
        self.ready, self.trusted, self._refused_a_step = False, trusted, False
        self.has_joined = False  # whether the terms are a server's own word, and not the cache's
        self._cache = None if cache is None else PolicyCache(cache)
        self._unsaved, self._saved_at, self._warn = False, -math.inf, Throttle(log.warning)
        if self._cache and self._cache.path.exists():
            try:
                with _reading_policy():
                    self._adopt(_checked(self._cache.read(), greeting))
            except PacelineError as error:
                self._cache.reject(error)

    @property
    def trained_run(self) -> str:
        """The id of the run that trained the released policy, or "" if that is still random
        or the rule is the release."""
        if not self.ready or self.lineup.rule_is_release:
            return ""
        is_trained = self.lineup.released.version > 0 or not self._joined.from_scratch
        return self._joined.run if is_trained else ""

    @property
    def misfit(self) -> bool:
        """Whether the program has given observations, and none has fitted the policy's spaces."""
        return self._refused_a_step and not self.trusted

    def fits(self, obs: Any, mask: Any) -> bool:
        """Whether the policy should take this step, and not the fallback.

        After one step has matched the spaces, this is always true, so that a later bad step raises.
        """
        if not self.trusted:
            try:
                StepTable(self._spec.with_room_for([obs]), 1).write(0, obs, mask)
                self.trusted = True
            except EnvError as error:
                self._refused_a_step = True
                self._warn(
                    "misfit",
                    f"The policy has other spaces than this program, so the fallback acts. {error}",
                )
        return self.trusted

    @_reading_policy()
    def join(self, reply: pb.JoinReply, *, in_use: bool) -> None:
        """Adopt a server's policies. If the agent is `in_use`, its step layout cannot change."""
        spec = read_spec(json.loads(reply.blueprint))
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
        self._unsaved = self.has_joined = True
        self.save(at_once=True)

    @_reading_policy()
    def update(self, reply: pb.ExchangeReply) -> None:
        rule_was_release = self.lineup.rule_is_release
        self._take(reply, self.lineup.samplers)
        if reply.HasField("weights") or self.lineup.rule_is_release != rule_was_release:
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
                if self.lineup.rule_is_release:
                    self._cache.clear()
                else:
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
        if not 0 <= reply.noise_exponent <= 2:
            raise ValueError(f"its noise has the exponent {reply.noise_exponent}")
        self._spec = read_spec(json.loads(reply.blueprint))
        self._make_sampler = sampler_factory(self._spec, reply.graph, reply.noise_exponent)
        self._make_sampler(self._decode(reply.weights).weights).warm_up()
        self._joined = copy.deepcopy(reply)
        self._joined.ClearField("weights")
        self._joined.ClearField("canary")
        self.terms = self._joined.terms
        self.takes_decisions = self.terms.HasField("default_reward")
        self._take(reply, ())
        self.ready = True

    def _take(self, reply: pb.JoinReply | pb.ExchangeReply, held: tuple[Sampler, ...]) -> None:
        policies = [self._decode(message) for message in reply.canary.weights]
        if reply.HasField("weights"):
            self._released = self._decode(reply.weights)
            policies.append(self._released)
        samplers = [*held, *(self._make_sampler(policy.weights) for policy in policies)]
        self.lineup = Lineup.of(self._released.weights.version, reply.canary, samplers)

    def _decode(self, message: pb.Weights) -> PolicyState:
        policy = PolicyState(self._spec, decode_weights(message), masked=False)
        policy.check()
        return policy


def _checked(cached: pb.JoinReply, greeting: pb.JoinRequest) -> pb.JoinReply:
    """Check that a cached policy has the name and spaces that the agent asks for."""
    spec = json.loads(cached.blueprint)
    if greeting.policy not in ("", cached.policy, *spec["agents"]):
        raise RelayError(f"It holds the policy {cached.policy!r}, not {greeting.policy!r}.")
    for key in _SPACES:
        wanted = getattr(greeting, key)
        if wanted and json.loads(wanted) != spec[key]:
            raise RelayError(f"Its policy has another {key}.")
    return cached
