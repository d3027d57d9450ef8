"""The steps of one open episode that have not been sent yet."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.blueprint import Blueprint
from paceline.errors import EnvError
from paceline.spaces import MASK_KEY
from paceline.wire.fragments import Ending, Piece, inputs_of
from paceline.wire.terms import LARGEST_NUMBER, RelayError, Terms

_FIRST_BYTES = 1 << 13


class Tape:
    """Slot `held` is for the next step. What is written there counts only once `advance` is
    called, so a step that is refused leaves no trace. One thread at a time."""

    def __init__(
        self,
        blueprint: Blueprint,
        step: np.dtype[Any],
        terms: Terms,
        episode: int,
        seed: int,
        emit: Callable[[Piece], None],
    ) -> None:
        self.held = self.sent = 0
        self.random = np.array([seed], np.uint64)
        self._blueprint, self._terms, self._episode, self._emit = blueprint, terms, episode, emit
        self._return = 0.0
        self._cut_at = -1 if terms.whole_episodes else terms.reward_window + terms.fragment_len
        self._allocate(step, _FIRST_BYTES // step.itemsize + 2)

    @property
    def steps(self) -> int:
        return self.sent + self.held

    def stage(self, obs: Any, mask: Any) -> bool:
        """Write the next step's observation, and its mask if it has one. Says whether it has."""
        blueprint, slot = self._blueprint, self.held
        if self._terms.whole_episodes and slot >= self._terms.longest_fragment:
            raise RelayError(
                f"This episode has reached {slot:,} steps, the most that the server takes: "
                "without a critic it learns from whole episodes. Call truncate(final_obs), or "
                "train with ppo or reinforce."
            )
        blueprint.observations.write(obs, self.inputs, slot)
        if mask is None and blueprint.observations.has_mask:
            mask = obs.get(MASK_KEY)
        if mask is None or not blueprint.actions.logits:
            return False
        blueprint.actions.write_mask(mask, self.masks[slot])
        return True

    def stage_final(self, obs: Any) -> None:
        if obs is None:
            raise RelayError(
                "A truncation needs the final observation, to estimate the return that was cut "
                "off. Pass the one that followed the last action; a true ending needs none."
            )
        self._blueprint.observations.write(obs, self.inputs, self.held)
        self._check_features()

    def check_staged(self, masked: bool) -> None:
        """Refuse a step that no action can be chosen for."""
        self._check_features()
        sizes = self._blueprint.actions.branches
        if (
            masked
            and not np.logical_or.reduceat(self.masks[self.held], sizes.cumsum() - sizes).all()
        ):
            raise EnvError(
                f"Step {self.steps}: the action mask forbids every action. Leave at least one "
                "legal, or end the episode."
            )

    def advance(self) -> None:
        """The staged step has its action."""
        self.held += 1
        if self.held == self._cut_at:
            self._cut(self._terms.fragment_len, Ending.OPEN)
        elif self.held + 2 > len(self.records):  # a step also writes the next one's memory
            earlier = self.table
            self._allocate(self.records.dtype, 2 * len(earlier))
            self.table[: len(earlier)] = earlier

    def weigh(self, reward: Any, step: Any, pending: float = 0.0) -> tuple[int, float]:
        """Check a reward, on top of `pending` ones. Returns its slot and value, for `credit`."""
        try:
            if isinstance(reward, str | bytes):
                raise TypeError
            value = float(reward)
        except (TypeError, ValueError, OverflowError):
            raise EnvError(f"A reward must be one number, not {reward!r}.") from None
        slot = self.held - 1 if step is None else self._slot_of(step)
        earlier = self._rewards.item(slot) if slot >= 0 else 0.0
        if not abs(earlier + pending + value) <= LARGEST_NUMBER:
            raise EnvError(
                f"Step {max(0, self.sent + slot)}: the reward is {value}. A step's rewards must "
                f"be finite, and add up to at most {LARGEST_NUMBER:g} either way."
            )
        return slot, value

    def credit(self, slot: int, value: float) -> None:
        """A reward from before the first action counts in the episode's return only."""
        self._return += value
        if slot >= 0:
            self._rewards[slot] = self._rewards.item(slot) + value

    def finish(self, ending: Ending) -> None:
        """After `stage_final`, for a truncation."""
        self._send(self.held, ending)

    def abandon(self) -> int:
        """Send the steps whose outcome is known, and say how many that leaves."""
        if not self._terms.whole_episodes:
            self._send(self.held - 1, Ending.OPEN)
        return self.held

    def _slot_of(self, step: Any) -> int:
        try:
            index = operator.index(step)
        except TypeError:
            index = -1
        if not 0 <= index < self.steps:
            raise RelayError(
                f"There is no step {step!r} to reward. This episode has had {self.steps:,} "
                "actions, and they count from 0."
            )
        window = self._terms.reward_window
        if index < self.steps - window and not self._terms.whole_episodes:
            raise RelayError(
                f"Step {index:,} is too far back to reward: only an episode's latest {window:,} "
                f"actions can be, and this one has had {self.steps:,}. Raise the server's "
                "reward_window."
            )
        return index - self.sent

    def _check_features(self) -> None:
        features = self.inputs.features[self.held]
        if not (usable := np.abs(features) <= LARGEST_NUMBER).all():
            column = usable.argmin()
            raise EnvError(
                f"Step {self.steps}: the observation holds {features[column]} at flat index "
                f"{column}. Every number must be finite, and at most {LARGEST_NUMBER:g} either way."
            )

    def _send(self, count: int, ending: Ending) -> None:
        longest = self._terms.longest_fragment
        while count > longest:
            self._cut(longest, Ending.OPEN)
            count -= longest
        if count > 0:
            self._cut(count, ending)

    def _cut(self, count: int, ending: Ending) -> None:
        head = (count, ending.value, self._episode, self.sent, self._return)
        self._emit(Piece(self.table[: count + 1].tobytes(), head))
        self.held, self.sent = self.held - count, self.sent + count
        if ending is Ending.OPEN:
            self.table[: self.held + 1] = self.table[count : count + self.held + 1]
            self._rewards[self.held :] = 0

    def _allocate(self, step: np.dtype[Any], slots: int) -> None:
        self.table = np.zeros((slots, step.itemsize), np.uint8)
        self.records = np.frombuffer(self.table, step)
        self.inputs = inputs_of(self.records)
        self.masks, self._rewards = self.records["masks"], self.records["rewards"]
