"""Telling the user, once, that a run is failing, and what to try."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.algorithms.bandit import CHANGES
from paceline.algorithms.base import BaseAlgorithm
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.evaluation.periodic import LIKELIEST, SAMPLED, SCORE
from paceline.runs.progress import Row
from paceline.training.options import Options

# Sparse rewards take a while to find, so warnings wait for half the run, clamped to these steps.
_LEAST_PATIENCE, _MOST_PATIENCE = 2000, 200_000
_ONE_STEP_EPISODES = 500  # after this many episodes of one step, the bandit is named
_LONG_EPISODE = 1000  # steps; the most common time limit of environments
# Returns are judged in blocks of episodes. A block has at least this many episodes, and every
# block after the first spans at least this share of the run.
_BLOCK_EPISODES, _BLOCK_SHARE = 20, 0.02
# The return counts as fallen once it has lost this share of its gain for this many blocks in a row.
_FALL, _BLOCKS_DOWN = 0.75, 4
# Exploration has collapsed when entropy, or a Gaussian's std, is below this share of its start.
_COLLAPSED = 0.02
_UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2  # of a Gaussian with a standard deviation of 1
_LOOKED_AT = 256  # how many steps of each batch the checks read
# Entropy is judged only if this share of steps has several legal actions. It may miss rarer ones.
_LEAST_SHARE_WITH_CHOICE = 0.05


@dataclass
class _Seen:
    """What Health remembers. Checkpoints store the fields under these names."""

    said: list[str] = field(default_factory=list)  # the kinds of warning already given
    episodes: int = 0
    extremes: list[float] = field(default_factory=list)  # the lowest and the highest return
    first_entropy: float | None = None
    clipped: float = 0.0  # the running share of Box actions that lie outside their bounds
    # The current block: its first step, and the count, sum and sum of squares of its returns.
    block: list[float] = field(default_factory=lambda: [0.0] * 4)
    # [mean, standard deviation] of the returns in the first, the best and the latest block.
    first: list[float] = field(default_factory=list)
    best: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)
    first_episodes: int = _BLOCK_EPISODES  # the size of the first block
    largest_error: float = 0.0  # the largest standard error of any block's mean
    # The count and the sum of the returns in all blocks after the first.
    later: list[float] = field(default_factory=lambda: [0.0, 0.0])
    blocks_down: int = 0
    untrained: bool = True  # whether the first block was played by a new policy
    has_long_episodes: bool = False  # whether any episode has had more than one step
    changes: int = 0  # how often a bandit has found that the world changed


class Health:
    """Watches a run's rows for signs of failure.

    Low entropy and clipped actions are normal for a policy that has finished learning, so they
    cause a warning only while the return is no better than at first."""

    def __init__(
        self, options: Options, specs: Mapping[str, ModelSpec], algorithm: BaseAlgorithm
    ) -> None:
        self._options, self._seen = options, _Seen(untrained=options.init_from is None)
        self._name, self._spec = next(iter(specs.items()))
        self._patience = min(max(options.steps // 2, _LEAST_PATIENCE), _MOST_PATIENCE)
        self._on_policy, self._one_step = not algorithm.replays, algorithm.one_step
        # Against itself, a policy's return says nothing of its strength.
        self._has_rivals = len(specs) > 1 or bool(options.past_selves)

    def describe(self) -> dict[str, Any]:
        return asdict(self._seen)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._seen = _Seen(**saved)

    def forget_returns(self) -> None:
        """Start comparing returns afresh, because the task has changed."""
        seen = self._seen
        seen.first, seen.best, seen.latest, seen.block[1:] = [], [], [], [0.0] * 3
        seen.later, seen.largest_error = [0.0, 0.0], 0.0
        seen.blocks_down, seen.untrained = 0, seen.untrained and not seen.episodes

    def notices(self, row: Row, batches: Mapping[str, SampleBatch]) -> list[str]:
        if row["Episodes"] and not math.isnan(row["AverageEpRet"]):
            self._count_returns(row)
        warnings = {
            "steps": self._misfit_episodes(batches),
            "idle": self._never_learns(),
            "same": self._same_return(row),
            "endless": self._endless(row, batches),
            "fallen": self._fallen(),
            "collapsed": self._collapsed(row, batches.get(self._name)),
            "clipped": self._clipped(row, batches.get(self._name)),
            "samples": self._must_sample(row),
        }
        said = self._seen.said
        new = {kind: text for kind, text in warnings.items() if text and kind not in said}
        said.extend(new)
        return [*new.values(), *self._changed(row)]

    def _count_returns(self, row: Row) -> None:
        seen, count, mean = self._seen, row["Episodes"], row["AverageEpRet"]
        seen.episodes += int(count)
        extremes = [*seen.extremes, row["MinEpRet"], row["MaxEpRet"]]
        seen.extremes = [min(extremes), max(extremes)]
        began, earlier, total, squares = seen.block
        total, squares = total + count * mean, squares + count * (mean**2 + row["StdEpRet"] ** 2)
        count += earlier
        seen.block = [began, count, total, squares]
        least_steps = _BLOCK_SHARE * min(self._options.steps, 10 * _MOST_PATIENCE)
        if seen.first and row["TotalEnvInteracts"] - began < least_steps:
            return
        # With init_from, sac and dqn end the first block early, at their first gradient step.
        changes_now = not (seen.first or seen.untrained) and row.get("GradSteps") and count > 2
        if count < _BLOCK_EPISODES and not changes_now:
            return
        seen.block = [row["TotalEnvInteracts"], 0.0, 0.0, 0.0]
        seen.latest = [total / count, math.sqrt(max(0, squares / count - (total / count) ** 2))]
        if seen.first:
            seen.later = [seen.later[0] + count, seen.later[1] + total]
        else:
            seen.first_episodes = int(count)
        seen.first, seen.best = seen.first or seen.latest, max(seen.best, seen.latest)
        (first, _), (best, spread), (latest, _) = seen.first, seen.best, seen.latest
        gained = max(best - first, 0 if seen.untrained else abs(best))
        # The best block may just have missed a rare loss, so allow for the noisiest block's error.
        seen.largest_error = max(seen.largest_error, seen.latest[1] / math.sqrt(count))
        noise = max(spread, seen.latest[1], seen.first[1], 4 * seen.largest_error)
        is_down = best - latest > max(_FALL * gained, noise)
        seen.blocks_down = seen.blocks_down + 1 if is_down else 0

    def _is_stuck(self) -> bool:
        """Whether a policy that began untrained still earns no more than it did at first."""
        seen = self._seen
        if not (seen.first and seen.untrained) or self._has_rivals:
            return False
        cancel_out = len(self._spec.agents) > 1 and not seen.first[0] and not seen.latest[0]
        # Where rewards are noisy, as clicks are, a gain shows only in the mean of many episodes.
        (first, spread), (episodes, total) = seen.first, seen.later
        has_gained = total > episodes * (first + spread / math.sqrt(seen.first_episodes))
        return seen.latest[0] <= first + 0.8 * spread and not (cancel_out or has_gained)

    def _misfit_episodes(self, batches: Mapping[str, SampleBatch]) -> str:
        """Name the bandit where episodes have one step, and its blind spot where they have more."""
        seen = self._seen
        if not seen.has_long_episodes:
            heads = [batch.heads for batch in batches.values()]
            seen.has_long_episodes = any((h["first_steps"] + h["lengths"] > 1).any() for h in heads)
        if self._one_step:
            if not seen.has_long_episodes:
                return ""
            return (
                "These episodes have several steps. bandit learns only each step's own reward, and "
                "ignores what an action does to later steps. If that matters, use ppo or dqn."
            )
        fits = self._on_policy and not (self._spec.actions.gaussians or self._has_rivals)
        if seen.has_long_episodes or seen.episodes < _ONE_STEP_EPISODES or not fits:
            return ""
        return (
            'Every episode so far has had one step. For such decisions, algo="bandit" learns from '
            "far fewer of them, and also from those that a rule made."
        )

    def _changed(self, row: Row) -> list[str]:
        """Unlike the other notices, this one comes each time."""
        earlier, self._seen.changes = self._seen.changes, int(row.get(CHANGES, 0))
        if self._seen.changes <= earlier:
            return []
        self.forget_returns()
        return [
            "The rewards have changed, so the bandit has forgotten all but the latest "
            f"{row['ReplaySize']:,.0f} decisions."
        ]

    def _never_learns(self) -> str:
        options = self._options
        if self._on_policy or options.replay_from or options.learning_starts < options.steps:
            return ""
        return (
            f"The run ends after {options.steps:,} steps, and learning_starts is "
            f"{options.learning_starts:,}, so it will learn nothing. Lower that, or leave it out."
        )

    def _same_return(self, row: Row) -> str:
        seen = self._seen
        if row["TotalEnvInteracts"] < self._patience or seen.episodes < _BLOCK_EPISODES:
            return ""
        if seen.extremes[0] < seen.extremes[1] or self._options.init_from is not None:
            return ""
        explore = "a higher ent_coef" if self._on_policy else "more exploration_steps"
        explore = "more steps" if self._one_step else explore
        explore = "noise_exponent=1" if self._spec.actions.gaussians else explore
        return (
            f"Every episode so far has had the same return, {seen.extremes[0]:g}, so nothing tells "
            "good actions from bad. Check that the reward depends on them. If success is rare, "
            f"reward progress too, or try {explore}, or init_from with an imitated rule."
        )

    def _endless(self, row: Row, batches: Mapping[str, SampleBatch]) -> str:
        options = self._options
        expected = options.remote or options.max_episode_steps
        if self._seen.episodes or expected or row["TotalEnvInteracts"] < self._patience:
            return ""
        heads = np.concatenate([batch.heads for batch in batches.values()])
        longest = int((heads["first_steps"] + heads["lengths"]).max(initial=0))
        if longest <= _LONG_EPISODE:
            return ""
        return (
            f"No episode has ended, and one has lasted {longest:,} steps, so there is no return to "
            "report or to choose the best policy by. Set max_episode_steps."
        )

    def _fallen(self) -> str:
        seen = self._seen
        if seen.blocks_down < _BLOCKS_DOWN or self._has_rivals:
            return ""
        return (
            f"The return has fallen to {seen.latest[0]:.4g}, far below its best of "
            f"{seen.best[0]:.4g}. best.safetensors has the best policy. Try a lower lr."
        )

    def _collapsed(self, row: Row, batch: SampleBatch | None) -> str:
        seen, actions, entropy = self._seen, self._spec.actions, row["Entropy"]
        if math.isnan(entropy) or not (batch and self._on_policy):
            return ""
        masks = batch.steps["masks"][:: 1 + len(batch) // _LOOKED_AT]
        if masks.shape[1] != actions.logits:  # with several learners, masks never reach the trainer
            return ""
        most = _most_entropy(masks, actions.branches)
        if not actions.gaussians and (most > 0).mean() < _LEAST_SHARE_WITH_CHOICE:
            return ""
        if seen.first_entropy is None:
            seen.first_entropy = entropy
        least = min(seen.first_entropy, most.mean()) * _COLLAPSED
        if actions.gaussians:
            masked_off = np.log(actions.branches).sum() - most.mean()
            least = seen.first_entropy - masked_off + actions.gaussians * math.log(_COLLAPSED)
        waited = row["TotalEnvInteracts"] >= self._patience / 2
        if not (entropy < least and waited and self._is_stuck()):
            return ""
        return (
            f"The entropy has collapsed from {seen.first_entropy:.3g} to {entropy:.3g} while the "
            "return is no better than at first, so the policy has stopped exploring. Try a lower "
            "lr, or a higher ent_coef."
        )

    def _clipped(self, row: Row, batch: SampleBatch | None) -> str:
        seen, actions = self._seen, self._spec.actions
        if not (batch and self._on_policy and actions.gaussians and actions.bounded):
            return ""
        samples = batch.steps["actions"][:: 1 + len(batch) // _LOOKED_AT, len(actions.branches) :]
        if samples.size:  # with several learners, actions may not reach the trainer
            seen.clipped += 0.3 * (float((np.abs(samples) > 1).mean()) - seen.clipped)
        by_noise = not actions.logits and row["Entropy"] > actions.gaussians * (_UNIT_ENTROPY + 0.4)
        if seen.clipped < (0.5 if by_noise else 0.9) or not (by_noise or self._is_stuck()):
            return ""
        fix = "a lower log_std_init or ent_coef" if by_noise else "a lower lr, or wider bounds"
        return (
            f"Most actions ({seen.clipped:.0%}) are clipped to the bounds of the action space, "
            f"where a change of the policy changes nothing. Try {fix}."
        )

    def _must_sample(self, row: Row) -> str:
        """Warn if sampled actions beat the likeliest ones in the run's last evaluation. Earlier
        evaluations do not count, because sampling also wins while a policy has yet to settle."""
        steps, every = self._options.steps, self._options.eval_every or 1
        is_last = row["TotalEnvInteracts"] // every >= steps // every
        was_sampled = row.get(SCORE, math.nan) > row.get(LIKELIEST, math.nan)
        if not (was_sampled and is_last):
            return ""
        return (
            f"In evaluation, sampled actions earn {row[SAMPLED]:.4g} and the likeliest only "
            f"{row[LIKELIEST]:.4g}, so the score is that of sampling. To get it from this policy, "
            "pass deterministic=False to act and evaluate, or --sample to paceline eval."
        )


def _most_entropy(masks: NDArray[np.bool_], branches: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each step, the entropy of choosing uniformly among what its mask allows."""
    by_branch = np.split(masks, np.cumsum(branches)[:-1], axis=1)
    return np.asarray(sum(np.log(legal.sum(axis=1).clip(1)) for legal in by_branch))
