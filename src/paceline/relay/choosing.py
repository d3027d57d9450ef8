"""Making one-step decisions. Agents do it here, and so does a server that decides over HTTP.

A decision is made in two parts. `Chooser.choose` draws a side and takes its action, with one pass
of a network at most. `weigh` then works out how likely every other side was to take that action.
That needs a pass for each side, and is much cheaper for many decisions at once, so an agent leaves
it to its uploader's thread.
"""

import math
import random
import reprlib
import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from paceline.acting.players import Choice
from paceline.data.decisions import RULE_VERSION, Decision, Side, recorded_log_prob
from paceline.data.model_spec import ModelSpec
from paceline.data.sources import Source
from paceline.data.spaces.candidates import count_rows
from paceline.data.steps import ONE_ROW, StepTable
from paceline.errors import EnvError
from paceline.relay.canary import NEEDS_RULE, Lineup, Shares, draw_side
from paceline.wire.protocol import LARGEST_NUMBER, CallError, check_id

_UNKNOWN, _NO_SHARES, _NO_VERSIONS = (math.nan,) * 4, (0.0,) * 4, (RULE_VERSION,) * 4


class Unweighed(NamedTuple):
    """A decision that `weigh` has still to complete. It begins with the fields of a Decision."""

    id: str
    step: bytes
    time: float
    side: Side
    version: int
    shares: Shares
    rule_chance: float  # 1 if the rule chose the same action, 0 if not, and NaN if it was not asked
    lineup: Lineup


class Chooser:
    """Makes the decisions of one policy. Threads may share it."""

    def __init__(self, spec: ModelSpec, seed: int | None = None) -> None:
        self.spec, self._random = spec, np.array([np.random.PCG64(seed).random_raw()], np.uint64)
        self._lots = random.Random()  # unseeded, or agents with equal seeds would draw equal sides
        self._spare_tables: deque[StepTable] = deque()  # making one would slow a decision down

    def choose(
        self, lineup: Lineup, id_: str, obs: Any, mask: Any, rule: Choice | None
    ) -> tuple[Any, Unweighed]:
        """Draw a side, and return its action, as a value of the action space, and the decision.

        While the `rule` has a share of the traffic it is asked every time, since its choice is a
        part of the action's probability.
        """
        check_id(id_)
        if lineup.rule_is_release and rule is None:
            raise CallError(NEEDS_RULE, "FAILED_PRECONDITION")
        shares = lineup.shares(rule is not None or lineup.has_reference)
        side, table = draw_side(shares, self._lots.random()), self._stage(obs, mask)
        rule_action, rule_chance, version = None, math.nan, RULE_VERSION
        if rule is not None and shares[Side.RULE] and not lineup.has_reference:
            table.check(ONE_ROW)
            write_rule_action(table, 0, rule, obs)
            rule_action, rule_chance = table.actions.tobytes(), 1.0
        if side is Side.RULE and rule_action is not None:
            table.records["log_probs"] = 0
        else:
            sampler = lineup.samplers[side]
            sampler.sample(table, ONE_ROW, self._random, False)
            version = sampler.version
            if rule_action is not None:
                rule_chance = float(table.actions.tobytes() == rule_action)
        action, step = self.spec.actions.decode_row(table.actions, 0), table.bytes.tobytes()
        self._spare_tables.append(table)
        return action, Unweighed(id_, step, time.time(), side, version, shares, rule_chance, lineup)

    def record(
        self, id_: str, obs: Any, action: Any, mask: Any, probability: float | None
    ) -> Decision:
        """The decision for an action that the program chose, with the `probability` that it had."""
        check_id(id_)
        known, table = read_probability(probability), self._stage(obs, mask)
        table.check(ONE_ROW)
        write_action(table, 0, action)
        table.records["log_probs"] = recorded_log_prob(known)
        step, version = table.bytes.tobytes(), Source.RECORDED.code
        self._spare_tables.append(table)
        sides = (_UNKNOWN, _NO_SHARES, _NO_VERSIONS)
        return Decision(id_, step, time.time(), Side.RECORDED, version, known, *sides)

    def _stage(self, obs: Any, mask: Any) -> StepTable:
        try:
            table = self._spare_tables.pop()
        except IndexError:
            table = StepTable(self.spec, 1, LARGEST_NUMBER)
        table.write(0, obs, mask)
        return table


def weigh(decisions: Sequence[Unweighed | Decision]) -> list[Decision]:
    """Give each decision its action's chance under each side, and under all sides together."""
    weighed: list[Any] = list(decisions)
    places = [i for i, decision in enumerate(decisions) if isinstance(decision, Unweighed)]
    for lineup, group in groupby(places, lambda place: weighed[place].lineup):
        members = list(group)
        pending: list[Unweighed] = [weighed[place] for place in members]
        shares = np.array([decision.shares for decision in pending])
        chances = _chances(lineup, pending, shares)
        mixtures = np.minimum(np.where(shares > 0, shares * chances, 0).sum(axis=1), 1)
        versions = (*(sampler.version for sampler in lineup.samplers), RULE_VERSION)[:4]
        rows = zip(members, pending, mixtures.tolist(), chances.tolist(), strict=True)
        for place, decision, mixture, by_side in rows:
            weighed[place] = Decision(*decision[:5], mixture, by_side, decision.shares, versions)
    return weighed


def _chances(lineup: Lineup, decisions: list[Unweighed], shares: NDArray[Any]) -> NDArray[Any]:
    """The chance of each decision's action under each side that had a share, and otherwise NaN."""
    spec, chances = lineup.released.spec, np.full(shares.shape, math.nan)
    if spec.actions.gaussians:  # a policy has only a density, which a rule's choice lacks
        return chances
    chances[:, Side.RULE] = [decision.rule_chance for decision in decisions]
    steps = np.frombuffer(b"".join([decision.step for decision in decisions]), spec.step_type)
    played = np.array([decision.version for decision in decisions])
    sides = [side for side in range(len(lineup.samplers)) if shares[:, side].any()]
    for sampler in {lineup.samplers[side] for side in sides}:
        # Where this version played, sampling has given the chance already.
        column, others = np.exp(steps["log_probs"], dtype=float), played != sampler.version
        if others.any():
            column[others] = sampler.chances(steps[others])
        chances[:, [side for side in sides if lineup.samplers[side] is sampler]] = column[:, None]
    return chances.clip(max=1)


def write_rule_action(table: StepTable, row: int, rule: Choice, obs: Any) -> None:
    """Ask the rule about the step in `row`, and write its action there. The rule gets the flat
    mask, which for candidates has an entry for each row of the observation."""
    count = count_rows(obs) if table.spec.observations.candidates else None
    action = rule(obs, table.masks[row, :count].copy())
    try:
        write_action(table, row, action)
    except EnvError as error:
        raise EnvError(f"The rule chose an action that cannot be taken. {error}") from None


def write_action(table: StepTable, row: int, action: Any) -> None:
    """Write a value of the action space into the step in `row`, whose mask must allow it."""
    layout, space = table.spec.actions, table.spec.actions.space
    is_plain_choice = type(space) is Discrete and isinstance(action, int | np.integer)
    # This shortcut takes a tenth of the time, which matters since it is on every decision's path.
    if is_plain_choice and 0 <= (choice := int(action) - int(space.start)) < layout.logits:  # type: ignore[attr-defined]
        table.actions[row, 0], legal = choice, table.masks[row, choice]
    else:
        table.actions[row] = layout.encode(action)
        legal = layout.legal(table.actions[row, None], table.masks[row, None]).all()
    if not legal:
        absent = ", or there is no such candidate" if table.spec.observations.candidates else ""
        raise EnvError(f"The mask forbids the action {reprlib.repr(action)}{absent}.")


def read_probability(probability: Any) -> float:
    """The `probability` of a recorded action as a number, which is NaN for None."""
    if probability is None:
        return math.nan
    if not (isinstance(probability, Real) and 0 < float(probability) <= 1):
        raise EnvError(
            f"probability must be above 0 and at most 1, not {reprlib.repr(probability)}. It is "
            "the chance that the program had of choosing this action. If that is unknown, leave "
            "it out."
        )
    return float(probability)
