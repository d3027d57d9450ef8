"""The steps of one open episode that have not been sent yet, and acting on them."""

import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.acting.players import Choice
from paceline.acting.sampler import Sampler
from paceline.data.decisions import recorded_log_prob
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.steps import ONE_ROW, StepTable, UnusableStepError
from paceline.engines.base import Floats
from paceline.errors import EnvError
from paceline.relay.canary import Assignment, Lineup, Scoreboard
from paceline.relay.choosing import write_action, write_rule_action
from paceline.wire.protocol import LARGEST_NUMBER, RelayError

if TYPE_CHECKING:  # this import needs the relay extra, and `import paceline` must work without it
    from paceline.wire import relay_pb2 as pb


class Fragment(NamedTuple):
    """One trajectory, in a form that is cheap to make, since an episode may have a single step."""

    records: bytes  # its step records, then one more that holds the final observation
    head: tuple[int, int, int, int, float]  # the fields of HEAD

    @property
    def length(self) -> int:
        return self.head[0]


def join_fragments(fragments: Sequence[Fragment], spec: ModelSpec) -> SampleBatch:
    step, heads = spec.step_type, np.array([fragment.head for fragment in fragments], HEAD)
    steps = bytearray().join([fragment.records[: -step.itemsize] for fragment in fragments])
    finals = b"".join([fragment.records[-step.itemsize :] for fragment in fragments])
    return SampleBatch(np.frombuffer(steps, step), heads, np.frombuffer(finals, step))


def read_reward(reward: Any, name: str = "A reward") -> float:
    try:
        if isinstance(reward, str | bytes):
            raise TypeError
        return float(reward)
    except (TypeError, ValueError, OverflowError):
        raise EnvError(f"{name} must be one number, not {reward!r}.") from None


class EpisodeBuffer:
    """Holds one episode's unsent steps, and passes them to `emit` in fragments. Not thread-safe.

    `held` is the number of unsent steps. The next step is first written ("staged") to slot `held`,
    and is counted only once it has its action. So a step that is refused leaves no trace.
    """

    _first_bytes = 1 << 13

    def __init__(
        self,
        lineup: Lineup,
        terms: "pb.Terms",
        scoreboard: Scoreboard,
        episode: int,
        seed: int,
        emit: Callable[[Fragment], None],
        frozen: bool,
        first_step: int = 0,
        rule: Choice | None = None,
    ) -> None:
        """A `frozen` episode takes the likeliest actions, and emits nothing. Steps before
        `first_step` were played without a policy, and are not kept. Without a `rule`, the
        caller must not ask for an action while the rule is the release."""
        self.held, self.sent, self._first_step = 0, first_step, first_step
        self.frozen, self._rule = frozen, rule
        self.assignment = Assignment(lineup, scoreboard, frozen, rule is not None)
        self._random, self._return = np.array([seed], np.uint64), 0.0
        self._spec, self._terms = lineup.released.spec, terms
        self._episode, self._emit = episode, emit
        self._whole_episodes = terms.whole_episodes and not frozen
        # The latest `_window` steps can still be rewarded. Once `_cut_at` steps are held, the
        # older ones are sent. Both are None where only whole episodes are sent.
        self._window = None if self._whole_episodes else terms.reward_window
        self._cut_at = self._window + terms.fragment_len if self._window else None
        # A frozen episode is not trained on, so a step may have more candidates than the table has
        # room for. Such a step is staged in a table of its own, and its slot stays unused.
        self._takes_any_rows = frozen and self._spec.scores_rows
        self._wide_step: StepTable | None = None
        self._allocate(self._first_bytes // self._spec.step_type.itemsize + 3)

    @property
    def steps(self) -> int:
        return self.sent + self.held

    def act(self, lineup: Lineup, obs: Any, mask: Any) -> Any:
        """Record one step, and return its action."""
        sampler = self.assignment.sampler(lineup, self.sent + self.held)
        if self._takes_any_rows or sampler is None:
            self.stage_turn(lineup, obs, mask)
            return self.act_on_staged([self], lineup)[0][0]
        self._write(obs, mask)
        try:
            rnn_state = sampler.sample(self._table, ONE_ROW, self._random, self.frozen, self.held)
        except UnusableStepError as error:
            raise EnvError(f"Step {self.steps}: {error}") from None
        action = self._spec.actions.decode_row(self._table.actions, self.held)
        self._advance(rnn_state)
        return action

    def record(self, lineup: Lineup, obs: Any, action: Any, mask: Any, probability: float) -> None:
        """Add a step whose action the program chose, with a `probability` that may be NaN."""
        self.stage(obs, mask)
        try:
            write_action(*self._staged, action)
        except EnvError as error:
            raise EnvError(f"Step {self.steps}: {error}") from None
        self._keep_given_action(lineup, probability)

    def stage(self, obs: Any, mask: Any) -> None:
        """Write and check the next step, for `act_on_staged`."""
        self._wide_step = self._as_wide_step(obs, mask)
        if not self._wide_step:
            self._write(obs, mask)
            self._check_staged()

    def stage_turn(self, lineup: Lineup, obs: Any, mask: Any) -> None:
        """Like `stage`, and if the rule plays this step, write its action too."""
        self.stage(obs, mask)
        if self._rule is not None and self.assignment.sampler(lineup, self.steps) is None:
            write_rule_action(*self._staged, self._rule, obs)

    @staticmethod
    def act_on_staged(buffers: Sequence["EpisodeBuffer"], lineup: Lineup) -> tuple[list[Any], int]:
        """Return an action for each buffer's staged step, and the number of network passes."""
        groups: dict[tuple[Sampler, bool], list[EpisodeBuffer]] = defaultdict(list)
        actions: dict[EpisodeBuffer, Any] = {}
        for buffer in buffers:
            sampler = buffer.assignment.sampler(lineup, buffer.steps)
            if sampler is None:
                table, row = buffer._staged
                actions[buffer] = table.spec.actions.decode_row(table.actions, row)
                # A trial compares whole episodes, so the chance of one action is not worked out.
                buffer._keep_given_action(lineup, math.nan)
            elif step := buffer._wide_step:
                sampler.for_spec(step.spec).sample(step, ONE_ROW, buffer._random, True)
                actions[buffer] = step.spec.actions.decode_row(step.actions, 0)
                buffer._wide_step = None
                buffer._advance(None)
            else:
                groups[sampler, buffer.frozen].append(buffer)
        passes = len(actions) + len(groups)
        for (sampler, frozen), group in groups.items():
            steps = StepTable(sampler.spec, len(group))
            steps.bytes[:] = [buffer._table.bytes[buffer.held] for buffer in group]
            random = np.concatenate([buffer._random for buffer in group])
            rnn_state = sampler.sample(steps, np.ones(len(group), bool), random, frozen)
            for row, buffer in enumerate(group):
                buffer._table.bytes[buffer.held], buffer._random[0] = steps.bytes[row], random[row]
                buffer._advance(None if rnn_state is None else rnn_state[row])
            actions |= zip(group, sampler.spec.actions.decode_each(steps.actions), strict=True)
        return [actions[buffer] for buffer in buffers], passes

    def stage_final(self, obs: Any, mask: Any) -> None:
        if obs is None:
            raise RelayError(
                "A truncation needs the final observation, to estimate the return that was cut "
                "off. Pass the one that followed the last action; a true ending needs none."
            )
        if self._as_wide_step(obs, mask, final=True):
            return
        table = self._table
        needs_mask = table.masked and table.spec.reads_final_masks
        if needs_mask and mask is None and not table.spec.observations.has_mask:
            if table.masks_padding:
                for field in (table.inputs.features, table.masks):
                    field[self.held] = field[max(self.held - 1, 0)]
                return
            warnings.warn(
                "An episode with masks was truncated without one, so every action is taken to be "
                "legal after its last step. Pass the final observation's mask to truncate.",
                stacklevel=3,
            )
        table.write_final(self.held, obs, mask)
        self._check_staged(final=True)

    def weigh(self, reward: Any, step: Any, pending: float = 0.0) -> tuple[int, float]:
        """Check a reward without adding it, and return its slot and value for `credit`.

        `pending` is the sum of checked rewards that will be added to the same step first.
        """
        value = read_reward(reward)
        slot = self.held - 1 if step is None else self._slot_of(step)
        earlier = self._rewards.item(slot) if slot >= 0 else 0.0
        if not abs(earlier + pending + value) <= LARGEST_NUMBER:
            raise EnvError(
                f"Step {max(0, self.sent + slot)}: the reward is {value}. A step's rewards must "
                f"be finite, and add up to at most {LARGEST_NUMBER:g} either way."
            )
        return slot, value

    def credit(self, slot: int, value: float) -> None:
        """Add a reward to a slot. A reward before the first action counts only in the return."""
        self._return += value
        if slot >= 0:
            self._rewards[slot] = self._rewards.item(slot) + value

    def finish(self, ending: Ending) -> None:
        """Send the remaining steps with this ending. For a truncation, call `stage_final` first."""
        self._send(self.held, ending)

    def interrupt(self) -> None:
        """Send every step of an episode that is still open when its agent or its server stops.

        An episode with one action is assumed to be a one-step episode, and counts as terminated. A
        longer one is bootstrapped from its last observation, since the next one never came.
        """
        if not self.held:
            return
        self._table.bytes[self.held] = self._table.bytes[self.held - 1]
        if self.steps == 1:
            self._send(self.held, Ending.TERMINATED)
        else:
            self._send(self.held, Ending.TRUNCATED if self._whole_episodes else Ending.OPEN)

    @property
    def _staged(self) -> tuple[StepTable, int]:
        """The table and the row of the staged step."""
        return (self._wide_step, 0) if self._wide_step else (self._table, self.held)

    def _keep_given_action(self, lineup: Lineup, probability: float) -> None:
        """Count the staged step, whose action the program or its rule has written."""
        sampler = self.assignment.sampler(lineup, self.steps) or lineup.released
        step, rnn_state = self._table.records[self.held], None
        if self._spec.rnn_size:  # a recurrent policy has to see every observation
            given = step["actions"].copy()
            rnn_state = sampler.sample(self._table, ONE_ROW, self._random.copy(), True, self.held)
            step["actions"] = given
        step["log_probs"], step["sources"] = recorded_log_prob(probability), Source.RECORDED
        self._advance(rnn_state)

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
        window = self._window
        if window and self._first_step <= index < self.steps - window:
            raise RelayError(
                f"Step {index:,} is too far back to reward: only an episode's latest {window:,} "
                f"actions can be, and this one has had {self.steps:,}. Raise the server's "
                "reward_window, or make the Agent with await_rewards=True."
            )
        return index - self.sent

    def _write(self, obs: Any, mask: Any) -> None:
        if self._whole_episodes and self.held >= self._terms.longest_fragment:
            raise RelayError(
                f"This episode has reached {self.held:,} steps, the most that the server takes: "
                "without a critic it learns from whole episodes. Call truncate(final_obs), or "
                "train with ppo or reinforce."
            )
        self._table.write(self.held, obs, mask)

    def _as_wide_step(self, obs: Any, mask: Any, *, final: bool = False) -> StepTable | None:
        """The step in a table of its own, if it has too many candidates and may have them."""
        spec = self._spec.with_room_for([obs]) if self._takes_any_rows else self._spec
        if spec is self._spec:
            return None
        step = StepTable(spec, 1, LARGEST_NUMBER)
        step.write(0, obs, mask)
        step.check(ONE_ROW, final=final)
        return step

    def _check_staged(self, *, final: bool = False) -> None:
        try:
            self._table.check(ONE_ROW, self.held, final=final)
        except UnusableStepError as error:
            raise EnvError(f"Step {self.steps}: {error}") from None

    def _advance(self, rnn_state: Floats | None) -> None:
        """Count the staged step, which now has its action. `rnn_state` is for the next step."""
        self.held += 1
        if rnn_state is not None:
            self._table.inputs.rnn_state[self.held] = rnn_state
        if self.held == self._cut_at:
            self._cut(self._terms.fragment_len, Ending.OPEN)
        elif self.held + 2 > len(self._rewards):
            earlier = self._table
            self._allocate(2 * len(earlier.bytes))
            self._table.bytes[: len(earlier.bytes)] = earlier.bytes
            self._table.masked = earlier.masked

    def _send(self, count: int, ending: Ending) -> None:
        longest = self._terms.longest_fragment
        while count > longest:
            self._cut(longest, Ending.OPEN)
            count -= longest
        if count > 0:
            self._cut(count, ending)

    def _cut(self, count: int, ending: Ending) -> None:
        head = (count, ending.value, self._episode, self.sent, self._return)
        table = self._table.bytes
        if not self.frozen:
            self.assignment.score(self._rewards[:count], self.sent, ending is not Ending.OPEN)
            self._emit(Fragment(table[: count + 1].tobytes(), head))
        self.held, self.sent = self.held - count, self.sent + count
        if ending is Ending.OPEN:
            table[: self.held + 1] = table[count : count + self.held + 1]
            self._rewards[self.held :] = 0
            self._table.records["sources"][self.held :] = Source.POLICY.value

    def _allocate(self, slots: int) -> None:
        self._table = StepTable(self._spec, slots, LARGEST_NUMBER)
        self._rewards = self._table.records["rewards"]
