"""The episodes and decisions of /v1/exchange as step records, once their types are checked."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from paceline.acting.c import arrays
from paceline.acting.c.arrays import BadValueError
from paceline.data.decisions import RULE_VERSION, Decision, Side
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.steps import Flags, Records
from paceline.relay.server.transport.http.exchange_bodies import SIDES
from paceline.relay.server.transport.http.guard import RefusalError
from paceline.wire.protocol import RelayError, check_id

Item = dict[str, Any]
_ROUNDING = 1e-4  # what a client's few digits may add to a sum of shares, or a log-probability


def read_episodes(spec: ModelSpec, episodes: Sequence[Item]) -> SampleBatch:
    items = [step for episode in episodes for step in episode["steps"]]
    with _naming(f"episodes[{n}].steps[{i}]" for n, i in _places(episodes)):
        steps = _read_steps(spec, items)
    steps["rewards"] = [item["reward"] for item in items]
    finals = np.zeros(len(episodes), spec.step_type)
    with _naming(f"episodes[{n}]" for n in range(len(episodes))):
        heads = np.array([_read_head(n, episode) for n, episode in enumerate(episodes)], HEAD)
    followed = np.flatnonzero(heads["endings"] != Ending.TERMINATED).tolist()
    with _naming(f"episodes[{n}].final" for n in followed):
        finals[followed] = _read_observations(spec, [episodes[n]["final"] for n in followed])
    return SampleBatch(steps, heads, finals)


def read_decisions(spec: ModelSpec, items: Sequence[Item]) -> list[Decision]:
    with _naming(f"decisions[{n}]" for n in range(len(items))):
        played = [item["versions"][SIDES.index(item["side"])] for item in items]
        steps = _read_steps(spec, [x | {"version": v} for x, v in zip(items, played, strict=True)])
        return [_read_decision(spec, n, item, steps[n]) for n, item in enumerate(items)]


def _read_head(number: int, episode: Item) -> tuple[int, int, int, int, float]:
    ending, first = Ending[episode["ending"].upper()], episode.get("first_step", 0)
    if ending is not Ending.TERMINATED and "final" not in episode:
        raise BadValueError(number, "Unless it has terminated, it needs its `final` observation.")
    if first and ending is not Ending.OPEN and "total" not in episode:
        raise BadValueError(number, "The last of several pieces needs the episode's `total`.")
    total = episode.get("total", sum(step["reward"] for step in episode["steps"]))
    return len(episode["steps"]), ending, episode["episode"], first, total


def _read_decision(spec: ModelSpec, number: int, item: Item, step: Any) -> Decision:
    side, versions, shares = SIDES.index(item["side"]), item["versions"], item["shares"]
    try:
        check_id(item["id"])
    except RelayError as error:
        raise BadValueError(number, str(error)) from None
    if not shares[side] or abs(sum(shares) - 1) > _ROUNDING:
        raise BadValueError(number, "Its shares must add up to 1, and its side must have one.")
    by_rule = side == Side.RULE and versions[side] == RULE_VERSION
    if by_rule != ("action" in item):
        raise BadValueError(number, "The rule gives an `action`, and a policy gives a `sample`.")
    chances = [math.nan] * len(SIDES)
    if not spec.actions.gaussians:  # a policy has only a density, which a rule's choice lacks
        own, given = math.exp(step["log_probs"]), item.get("chances", [None] * len(SIDES))
        for other, chance in enumerate(given):
            known = math.nan if chance is None else chance
            chances[other] = own if versions[other] == versions[side] else known
    terms = (share * chance for share, chance in zip(shares, chances, strict=True) if share)
    made, probability = time.time() - item.get("age", 0), float(np.minimum(sum(terms), 1))
    choice = (side, versions[side], probability, chances, shares, versions)
    return Decision(item["id"], step.tobytes(), made, *choice)


def _read_steps(spec: ModelSpec, items: Sequence[Item]) -> Records:
    """All but their rewards. A step has a policy's `sample`, or else the program's `action`."""
    steps, layout = _read_observations(spec, items), spec.actions
    for number, item in enumerate(items):
        is_sampled = "sample" in item and "log_probability" in item and item.get("version", -1) >= 0
        if is_sampled == ("action" in item):
            raise BadValueError(
                number,
                "Give a policy's `sample` with its `log_probability` and version, or else the "
                "`action` that the program chose.",
            )
    given = np.array(["action" in item for item in items])
    values = np.array([item.get("action") or item["sample"] for item in items])
    (centre, spread, low, high), columns = (
        arrays.action_mapping(layout),
        arrays.action_columns(layout),
    )
    clipped = np.where(columns < len(layout.branches), values, np.clip(values, low, high))
    unscaled = (clipped - centre) / np.where(spread, spread, 1)
    steps["actions"][:, columns] = np.where(given[:, None], unscaled, values)
    _require(layout.exist(steps["actions"]), "Its action has a choice that does not exist.")
    _require(layout.legal(steps["actions"], steps["masks"]), "Its action is not among the legal.")
    log_probs = np.where(given, 0, [item.get("log_probability", 0) for item in items])
    if not layout.gaussians:  # a density may exceed 1
        _require(log_probs <= _ROUNDING, "The log_probability of a choice is at most 0.")
        log_probs = np.minimum(log_probs, 0)
    steps["log_probs"], steps["sources"] = log_probs, np.where(given, Source.RECORDED, 0)
    steps["versions"] = np.where(given, 0, [item.get("version", 0) for item in items])
    return steps


def _read_observations(spec: ModelSpec, items: Sequence[Item]) -> Records:
    """Records with the observation, the mask and the memory filled in."""
    steps, context = np.zeros(len(items), spec.step_type), arrays.context_size(spec)
    values, masks = np.zeros((len(items), arrays.observation_size(spec))), steps["masks"]
    for number, item in enumerate(items):
        observation, mask, choices = item["observation"], item.get("mask"), spec.actions.logits
        if spec.scores_rows:
            choices, rest = divmod(len(observation) - context, spec.candidate_rows.width)
            if rest or (mask is not None and len(mask) != choices):
                raise BadValueError(
                    number,
                    f"An observation has {context} numbers and then rows of "
                    f"{spec.candidate_rows.width}, and a mask has an entry for each row.",
                )
        values[number, : len(observation)] = observation
        masks[number, :choices] = True if mask is None else mask
    arrays.write_observations(spec, values, steps)
    if spec.scores_rows:
        spec.candidate_rows.of(steps["features"])[~masks] = 0
    if items and "memory" in items[0]:
        steps["rnn_state"] = [item["memory"] for item in items]
    return steps


def _require(holds: Flags, reason: str) -> None:
    if not holds.all():
        raise BadValueError(int(holds.argmin()), reason)


def _places(episodes: Sequence[Item]) -> Iterator[tuple[int, int]]:
    return ((n, i) for n, episode in enumerate(episodes) for i in range(len(episode["steps"])))


@contextmanager
def _naming(fields: Iterator[str]) -> Iterator[None]:
    """Refuse the request if a step is at fault. `fields` names each step, and is read only then."""
    try:
        yield
    except BadValueError as error:
        raise RefusalError(422, f"{list(fields)[error.step]}: {error}") from None
