"""Deciding for HTTP clients, and storing what they send."""

import asyncio
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from paceline.data.decisions import Decision, Reward, Side
from paceline.data.steps import ONE_ROW, StepTable
from paceline.errors import EnvError, PacelineError
from paceline.relay.choosing import Chooser, Unweighed, weigh
from paceline.relay.server.intake.ledger import Ledger
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.server.transport.http.bodies import Bodies, situation_of, to_json
from paceline.relay.server.transport.http.guard import RefusalError
from paceline.relay.server.transport.inference import InferenceServer
from paceline.wire.protocol import NO_DEFAULT_REWARD, CallError, check_id, check_reward

_SIDE_NAMES = [side.name.lower() for side in Side]


class _Batch:
    """What the requests of one turn of the event loop store, in one transaction."""

    def __init__(self) -> None:
        self.decisions: dict[str, Any] = {}  # by id; each is a Decision once it has been stored
        self.rewards: list[Reward] = []
        self.failure: Exception | None = None


class Desk:
    """Answers the requests about one policy. `decide` and `reward` run in the event loop, since
    handing them to a thread would cost more than they do. The others may run in any thread."""

    def __init__(self, policy: ServedPolicy, inference: InferenceServer) -> None:
        self.bodies, self._policy, self._inference = Bodies(policy.spec), policy, inference
        self._chooser, self._batch = Chooser(policy.spec), _Batch()
        self._guardrails, self._has_rule = tuple(policy.terms.guardrails), False
        if policy.ledger:
            inference.current_lineup().released.warm_up()

    @property
    def _ledger(self) -> Ledger:
        if self._policy.ledger is None:
            raise RefusalError(409, NO_DEFAULT_REWARD)
        return self._policy.ledger

    async def decide(self, request: Any) -> dict[str, Any]:
        ledger, id_ = self._ledger, request.id
        while id_ in self._batch.decisions:  # a repeat must find the first one in the ledger
            await asyncio.sleep(0)
        choice: Any = self._choose(request)
        earlier = ledger.earlier(id_)
        is_repeat = earlier is not None and ledger.same_request(earlier, choice)
        # The ledger also gets repeats and conflicts, which it counts.
        batch = self._batch
        batch.decisions[id_] = earlier if is_repeat else choice
        await self._store(batch)
        if earlier and not is_repeat:
            raise RefusalError(
                409,
                "id: A decision with another observation or mask has this id, so a reward could "
                "be for either. Give each decision an id of its own.",
            )
        decision: Decision = batch.decisions[id_]
        step = np.frombuffer(decision.step, self._policy.spec.step_type)
        return self._answer(step["actions"], decision.probability, decision.version, decision.side)

    async def reward(self, request: Any) -> None:
        metrics = request.metrics or {}
        check_id(request.id)
        try:
            check_reward(request.reward, metrics, self._guardrails)
        except PacelineError as error:  # the reward itself has been checked with its type
            raise RefusalError(422, f"metrics: {error}") from None
        self._batch.rewards.append(Reward(request.id, request.reward, metrics, time.time()))
        await self._store(self._batch)

    def record(self, requests: Sequence[Any]) -> None:
        """Store all of the decisions, or none."""
        ledger, decisions = self._ledger, []
        for index, item in enumerate(requests):
            try:
                decisions.append(
                    self._chooser.record(
                        item.id, item.observation, item.action, item.mask, item.probability
                    )
                )
            except PacelineError as error:
                is_id = not isinstance(error, EnvError)
                field = "id" if is_id else self._field_at_fault(item, "action")
                raise RefusalError(422, f"[{index}].{field}: {error}") from None
        ledger.add(decisions, ())

    def find(self, id_: str) -> dict[str, Any] | None:
        if not (found := self._policy.ledger and self._policy.ledger.find(id_)):
            return None
        actions = found.step["actions"][None].copy()
        return {
            "id": found.id,
            "time": datetime.fromtimestamp(found.time, UTC).isoformat(timespec="milliseconds"),
            **situation_of(self._policy.spec, found.step),
            **self._answer(actions, found.probability, found.version, found.side),
            "state": found.state,
            "reward": found.reward,
            "metrics": dict(found.metrics),
        }

    def _choose(self, request: Any) -> Unweighed:
        id_, obs, mask = request.id, request.observation, request.mask
        rule = None if request.rule_action is None else lambda *_: request.rule_action
        try:
            if rule and not self._has_rule:
                # Only a request that is sound may make the rule the release.
                self._chooser.record(id_, obs, request.rule_action, mask, None)
                self._policy.releases.adopt_rule()
                self._has_rule = True
            return self._chooser.choose(self._inference.current_lineup(), id_, obs, mask, rule)[1]
        except EnvError as error:
            field = self._field_at_fault(request, "rule_action")
            raise RefusalError(422, f"{field}: {error}") from None
        except CallError as error:  # the rule is the release, and the request has none
            raise RefusalError(422, f"rule_action: {error}") from None

    def _field_at_fault(self, request: Any, action_field: str) -> str:
        """The first field that does not fit, where the types of all fields are right."""
        step = StepTable(self._policy.spec, 1)
        for field, mask in (("observation", None), ("mask", request.mask)):
            try:
                step.write(0, request.observation, mask)
                step.check(ONE_ROW)
            except EnvError:
                return field
        return action_field

    async def _store(self, batch: _Batch) -> None:
        """Let the other requests that have arrived join the batch. The first to go on stores it.
        So batches grow with the load, and a lone request waits for nothing."""
        await asyncio.sleep(0)
        if batch is self._batch:
            self._batch = _Batch()
            try:
                decisions = weigh(list(batch.decisions.values()))
                self._ledger.add(decisions, batch.rewards)
                batch.decisions = {decision.id: decision for decision in decisions}
            except Exception as error:  # none of the batch's requests may be confirmed
                batch.failure = error
        if batch.failure:
            raise batch.failure

    def _answer(
        self, actions: Any, probability: float | None, version: int, side: int
    ) -> dict[str, Any]:
        return {
            "action": to_json(self._policy.spec.actions.decode_row(actions, 0)),
            "probability": None if probability is None or math.isnan(probability) else probability,
            "version": version,
            "side": _SIDE_NAMES[side],
        }
