"""A Gymnasium vector environment, in any of its three autoreset modes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import MASK_KEY
from paceline.data.steps import Flags
from paceline.data.values import decode
from paceline.envs.answers import Answer
from paceline.envs.api import call_reset, read_numbers, read_reset, read_step
from paceline.envs.autoresets import cancel_autoresets, keeps_autoresets
from paceline.envs.calls import EnvCall
from paceline.envs.envpool import is_pool, reseeded
from paceline.envs.rows import Actions, Envs, Episode, Heartbeat
from paceline.envs.source import EnvSource
from paceline.errors import EnvError
from paceline.runtime.jit import kernel

_ALL = slice(None)
_MODE = "autoreset_mode"
_DECLARE = f'Set metadata["{_MODE}"] to the gymnasium.vector.AutoresetMode that it follows.'
_FINAL_KEYS = {"final_obs", "final_observation", "terminal_observation"}  # now, and in older APIs


class VectorEnvs(Envs):
    """One vector environment. A row that is resetting, or has played its share, is not `acting`."""

    def __init__(
        self,
        env: Any,
        source: EnvSource,
        specs: dict[str, ModelSpec],
        copies: range,
        heartbeat: Heartbeat,
    ) -> None:
        super().__init__(source, specs, copies, heartbeat)
        self._env = env
        (self._rows,) = self.rows.values()
        self._observations = self._rows.spec.observations
        self._actions = self._rows.spec.actions
        base = getattr(env, "unwrapped", env)
        holds_scalars = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Those two write their mode into metadata that other environments of the class share.
        declared = base.autoreset_mode if holds_scalars else getattr(env, "metadata", {}).get(_MODE)
        try:
            self._mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)
        except ValueError:
            raise EnvError(f"{source.name} declares the mode {declared!r}. {_DECLARE}") from None
        self._guessing = not declared
        self._resets_singly = holds_scalars or self._mode is AutoresetMode.DISABLED
        self._limit, self._cleanup = source.max_episode_steps, ExitStack()
        self._cleanup.callback(lambda: source.close(self._env))
        if self._limit and base is not env and isinstance(base, SyncVectorEnv):
            # Some wrappers refuse to reset one copy alone, so the limit goes beneath them.
            self._cleanup.callback(setattr, base, "envs", base.envs)
            base.envs, self._limit = [TimeLimit(own, self._limit) for own in base.envs], None
        elif self._limit and base is not env and holds_scalars and len(copies) > 1:
            self._resets_singly = _resets_one_copy(env)
        self._ask_for_masks = _mask_method(env, holds_scalars)
        self._steps = np.zeros(len(copies), np.int64)
        self._finished = np.zeros(len(copies), bool)
        self._warned = False
        self._episodes_left: NDArray[np.int64] | None = None

    def step(self) -> int:
        rows = self._rows
        outcome = self._env.step(self._actions.decode_batch(rows.steps.actions))
        try:
            observations, rewards, terminated, truncated, info = read_step(outcome)
            if not (
                type(rewards) is type(terminated) is type(truncated) is np.ndarray
                and rewards.shape == terminated.shape == truncated.shape == rows.acting.shape
            ):
                rewards = read_numbers(rewards, "the reward", len(rows.acting))
                terminated = read_numbers(terminated, "terminated", len(rows.acting))
                truncated = read_numbers(truncated, "truncated", len(rows.acting))
            rows.rewards[...], rows.terminated[...], rows.truncated[...] = (
                rewards,
                terminated,
                truncated,
            )
            info = info if type(info) is dict else _as_dict(info)
            if self._guessing:
                self._check_guess(info)
        except EnvError as error:
            raise EnvError(f"{self.source.name}: {error}") from None
        steps, truncations = _settle(
            rows.acting, rows.rewards, rows.terminated, rows.truncated, self._finished, self._steps
        )
        self._heartbeat(steps)
        self._show(observations, info)
        if truncations:
            self._keep_final_observations(info)
        restart = self._truncate_overdue() if self._limit else None
        if info or rows.infos.sum_keys:
            self._record_infos(info)
        if self._mode is AutoresetMode.NEXT_STEP:
            np.logical_not(self._finished, out=rows.acting)
        else:
            rows.acting.fill(True)
        if self._mode is AutoresetMode.DISABLED:
            restart = self._finished.copy() if restart is None else restart | self._finished
        if restart is not None and restart.any():
            self._reset_some(restart)
        if self._episodes_left is not None:
            self._episodes_left -= rows.terminated | rows.truncated
            rows.acting &= self._episodes_left > 0
        return steps

    def allow(self, episodes: Sequence[int]) -> None:
        if self._episodes_left is not None:
            self._reset_all()  # copies cannot pause, so those that were done have wandered on
        self._episodes_left = np.array(episodes, np.int64)
        self._rows.acting &= self._episodes_left > 0

    @property
    def playing(self) -> bool:
        return self._episodes_left is None or bool(self._episodes_left.any())

    def open_episodes(self, taken: Actions) -> list[Episode | None]:
        return [None] * len(self.copies)

    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        seed: int | None = seeds[0]
        if is_pool(getattr(self._env, "unwrapped", None)) and self.source.instance is None:
            self._env, seed = reseeded(self._env, seeds[0]), None
        if self.source.instance is not None and keeps_autoresets(self._env):
            # Its owner may have left any copy with an autoreset to come. One step uses those up.
            self._reset_all(seed)
            steps = self._rows.steps
            steps.actions[:] = self._actions.argmax(steps.masks)
            _, _, terminated, truncated, _ = self._env.step(
                self._actions.decode_batch(steps.actions)
            )
            self._finished[:] = terminated | truncated
        if calls:  # they always came after some reset
            self._reset_all(seed)
        for call in calls:
            self.call(call)
        self._reset_all(seed)
        return list(range(len(self.copies)))

    def call(self, call: EnvCall) -> list[Any]:
        """A vector environment with no copies inside is called once."""
        base = getattr(self._env, "unwrapped", self._env)
        if isinstance(base, SyncVectorEnv):
            return [call.make(own) for own in base.envs]
        if isinstance(base, AsyncVectorEnv) and all(base.call("has_wrapper_attr", call.name)):
            positional, keywords = decode(call.arguments)
            return [Answer(own, None) for own in base.call(call.name, *positional, **keywords)]
        return [call.make(self._env)]

    def first_env(self) -> Any:
        return self._env

    def close(self) -> None:
        self._cleanup.close()

    def raw_observation(self, policy: str, row: int) -> Any:
        return _of_row(self._raw, row, by_leaf=True)

    def _record_infos(self, info: dict[str, Any]) -> None:
        rows = self._rows
        ended = rows.terminated | rows.truncated
        for row in np.flatnonzero(rows.acting if rows.infos.sum_keys else ended).tolist():
            own = _info_of_row(info, row, len(ended))
            if ended[row]:
                rows.infos.finish(row, own.get("final_info", own))
            else:
                rows.infos.add(row, own)

    def _check_guess(self, info: dict[str, Any]) -> None:
        """With no mode declared, the next step resets, unless an outcome says otherwise."""
        rows = self._rows
        ended = rows.terminated | rows.truncated
        if (ended & rows.acting).any() and _FINAL_KEYS & info.keys():
            self._mode, self._guessing = AutoresetMode.SAME_STEP, False
        elif ((ended | (rows.rewards != 0)) & self._finished).any():
            raise EnvError(
                "step() gave a reward or an ending just after an episode had ended, so it does not "
                f"spend that step on a reset, as Gymnasium's default mode does. {_DECLARE}"
            )
        elif ended.any() and not self._warned:
            self._warned = True
            self.notices.append(
                f"{self.source.name} declares no {_MODE}, so the step after an ending is taken to "
                f"be a reset, and is not learned from. {_DECLARE}"
            )

    def _reset_all(self, seed: int | None = None) -> None:
        cancel_autoresets(self._env, self._finished)
        self._finished.fill(False)
        try:
            observations, info = read_reset(call_reset(self._env, seed=seed), batched=True)
        except EnvError as error:
            raise EnvError(f"{self.source.name}: {error}") from None
        self._show(observations, _as_dict(info))
        self._rows.acting.fill(True)
        self._steps.fill(0)
        self._rows.infos.forget(_ALL)
        self._heartbeat(0)

    def _reset_some(self, which: Flags) -> None:
        if not self._resets_singly:
            return self._reset_all()
        rows = self._rows
        # The reset's info speaks only of the copies that it resets.
        others = rows.steps.bytes[~which]
        observations, info = self._env.reset(options={"reset_mask": which})
        self._show(observations, _as_dict(info))
        rows.steps.bytes[~which] = others
        rows.acting[which] = True
        self._steps[which] = 0

    def _truncate_overdue(self) -> Flags:
        rows = self._rows
        running = rows.acting & ~self._finished
        overdue: Flags = running & (self._steps >= (self._limit or 0))
        if overdue.any():
            if not self._resets_singly:
                overdue = running
            rows.truncated |= overdue
            self._copy_to_finals(overdue)
        return overdue

    def _keep_final_observations(self, info: dict[str, Any]) -> None:
        rows = self._rows
        if self._mode is not AutoresetMode.SAME_STEP:
            return self._copy_to_finals(rows.truncated)
        if not (keys := _FINAL_KEYS & info.keys()):
            raise EnvError(
                f"{self.source.name} resets in the same step, but truncated an episode without "
                'its final observation. Put that in info["final_obs"].'
            )
        for row in np.flatnonzero(rows.truncated).tolist():
            last_info = _info_of_row(info, row, len(self.copies)).get("final_info") or {}
            rows.finals.write_final(row, _of_row(info[min(keys)], row), last_info.get(MASK_KEY))

    def _copy_to_finals(self, which: Flags) -> None:
        self._rows.finals.bytes[which] = self._rows.steps.bytes[which]

    def _show(self, observations: Any, info: dict[str, Any]) -> None:
        self._raw = observations
        try:
            self._observations.write(observations, self._rows.steps.inputs, _ALL)
            if self._actions.logits:
                self._show_masks(observations, info)
        except EnvError as error:
            raise EnvError(f"{self.source.name}: {error}") from None

    def _show_masks(self, observations: Any, info: dict[str, Any]) -> None:
        steps, given = self._rows.steps, None
        if self._observations.has_mask:
            masks = observations[MASK_KEY]
        elif MASK_KEY in info:
            masks, given = info[MASK_KEY], info.get(f"_{MASK_KEY}")
        elif self._ask_for_masks:
            masks = self._ask_for_masks()
        else:
            if steps.masked:
                steps.masks.fill(True)
            return
        steps.masked = True
        if isinstance(masks, np.ndarray) and masks.dtype != object:
            self._actions.write_mask(masks, steps.masks)
        else:
            by_leaf = self._observations.has_mask
            for row, target in enumerate(steps.masks):
                self._actions.write_mask(_of_row(masks, row, by_leaf), target)
        if given is not None:
            steps.masks[~given] = True


@kernel()
def _settle(
    acted: Flags,
    rewards: NDArray[np.float64],
    terminated: Flags,
    truncated: Flags,
    finished: Flags,
    episode_steps: NDArray[np.int64],
) -> tuple[int, int]:
    """Note which copies have `finished`, and erase the outcomes of those that had not `acted`.
    Returns the number of steps and of truncations."""
    steps = truncations = 0
    for row in range(len(acted)):
        finished[row] = terminated[row] or truncated[row]
        episode_steps[row] = 0 if finished[row] else episode_steps[row] + acted[row]
        if not acted[row]:
            rewards[row], terminated[row], truncated[row] = 0, False, False
        steps += acted[row]
        truncations += truncated[row]
    return steps, truncations


def _as_dict(infos: Any) -> dict[str, Any]:
    """Gymnasium's DictInfoToList, undone."""
    if not isinstance(infos, list | tuple):
        return dict(infos or {})
    keys = dict.fromkeys(key for info in infos for key in info)
    joined: dict[str, Any] = {key: [info.get(key) for info in infos] for key in keys}
    return joined | {f"_{key}": np.array([key in info for info in infos]) for key in keys}


def _resets_one_copy(env: Any) -> bool:
    env.reset()
    try:
        env.reset(options={"reset_mask": np.arange(env.num_envs) == 0})
    except (AssertionError, ValueError):
        return False
    return True


def _info_of_row(info: dict[str, Any], row: int, copies: int) -> dict[str, Any]:
    """One copy's part. A key `_name` says which copies have `name`."""
    own = {}
    for key, values in info.items():
        given = info.get(f"_{key}")
        given = given if isinstance(given, np.ndarray) and given.shape == (copies,) else None
        if str(key)[:1] == "_" or key in _FINAL_KEYS or not (given is None or given[row]):
            continue
        if isinstance(values, dict):
            own[key] = _info_of_row(values, row, copies)
        elif not (isinstance(values, list | tuple) or np.ndim(values)):
            own[key] = values
        elif len(values) == copies:
            own[key] = values[row]
    return own


def _of_row(batch: Any, row: int, by_leaf: bool = False) -> Any:
    """One copy's part of a batch. Observations batch tuples leaf by leaf; infos do not."""
    if isinstance(batch, dict):
        return {k: _of_row(part, row, by_leaf) for k, part in batch.items() if str(k)[:1] != "_"}
    if by_leaf and isinstance(batch, tuple):
        return tuple(_of_row(part, row, by_leaf) for part in batch)
    return batch[row]


def _mask_method(env: Any, holds_scalars: bool) -> Callable[[], Any] | None:
    base = getattr(env, "unwrapped", env)
    if holds_scalars and all(base.call("has_wrapper_attr", "action_masks")):
        return lambda: base.call("action_masks")
    return getattr(env, "action_masks", getattr(base, "action_masks", None))
