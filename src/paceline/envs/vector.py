"""A Gymnasium vector environment, in any of its three autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from paceline.data.spaces import MASK_KEY
from paceline.data.spaces.tree import CANDIDATES_KEY
from paceline.data.steps import Flags
from paceline.data.values import decode
from paceline.envs.api import call_reset, read_numbers, read_reset, read_step, unwrapped
from paceline.envs.calls import Answer, EnvCall
from paceline.envs.episode_seeds import Generator, generators_of, restart_generators
from paceline.envs.global_random import GlobalStreams, seeded_entropy
from paceline.envs.rows import Envs, Episode
from paceline.envs.vector_workarounds import (
    cancel_autoresets,
    is_envpool,
    keeps_autoresets,
    reseed_envpool,
)
from paceline.errors import EnvError
from paceline.runtime.jit import kernel

_ALL = slice(None)
_MODE = "autoreset_mode"
_DECLARE = f'Set metadata["{_MODE}"] to the gymnasium.vector.AutoresetMode that it follows.'
# The keys of `info` under which environments that reset in the same step put final observations.
_FINAL_KEYS = {"final_obs", "final_observation", "terminal_observation"}


class VectorEnvs(Envs):
    """One vector environment. A row is not `acting` while it resets or has no episodes left."""

    def __post_init__(self) -> None:
        super().__post_init__()
        (self._env,), (self._rows,) = self.envs, self.rows.values()
        self._observations, self._actions = self._rows.spec.observations, self._rows.spec.actions
        env, base, name = self._env, unwrapped(self._env), self.source.name
        holds_scalars = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # These two classes write their mode into a metadata dict that other instances share.
        declared = base.autoreset_mode if holds_scalars else getattr(env, "metadata", {}).get(_MODE)
        try:
            self._mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)
        except ValueError:
            raise EnvError(f"{name} declares the mode {declared!r}. {_DECLARE}") from None
        self._mode_is_guessed, self._warned = not declared, False
        self._resets_singly = holds_scalars or self._mode is AutoresetMode.DISABLED
        self._time_limit, self._unlimited_copies = self.source.max_episode_steps, None
        if self._time_limit and base is not env and isinstance(base, SyncVectorEnv):
            # Some vector wrappers cannot reset one copy alone, so give each copy its own TimeLimit.
            self._unlimited_copies = base.envs
            base.envs = [TimeLimit(scalar_env, self._time_limit) for scalar_env in base.envs]
            self._time_limit = None
        elif self._time_limit and base is not env and holds_scalars and len(self.copies) > 1:
            self._resets_singly = _can_reset_one_copy(env)
        self._ask_for_masks = _mask_method(env, holds_scalars)
        self._lengths = np.zeros(len(self.copies), np.int64)  # the steps of each episode so far
        self._ended = np.zeros(len(self.copies), bool)  # the last step ended the copy's episode
        self._episodes_left: NDArray[np.int64] | None = None
        self._generators: list[Generator] = []  # those that the first, seeded reset made

    def step(self) -> int:
        rows, count = self._rows, len(self.copies)
        outcome = self._env.step(self._actions.decode_batch(rows.steps.actions))
        try:
            observations, rewards, terminated, truncated, info = read_step(outcome)
            rows.rewards[...] = read_numbers(rewards, "the reward", count)
            rows.terminated[...] = read_numbers(terminated, "terminated", count)
            rows.truncated[...] = read_numbers(truncated, "truncated", count)
            info = _as_dict(info)
            if self._mode_is_guessed:
                self._check_guessed_mode(info)
            if rows.steps.masks_padding:  # these stay if a final observation has no mask
                rows.finals.bytes[rows.truncated] = rows.steps.bytes[rows.truncated]
            self._show(observations, info)
        except EnvError as error:
            raise EnvError(f"{self.source.name}: {error}") from None
        steps, truncations = _count_steps(rows.acting, *rows.outcomes, self._ended, self._lengths)
        self.heartbeat(steps)
        if truncations:
            self._keep_final_observations(observations, info)
        restart = self._truncate_overdue(self._time_limit) if self._time_limit else None
        if info or rows.infos.every_step:
            self._record_infos(info)
        if self._mode is AutoresetMode.NEXT_STEP:
            np.logical_not(self._ended, out=rows.acting)
        else:
            rows.acting.fill(True)
        if self._mode is AutoresetMode.DISABLED:
            restart = self._ended.copy() if restart is None else restart | self._ended
        if restart is not None and restart.any():
            self._reset_some(restart)
        if self._episodes_left is not None:
            self._episodes_left -= rows.terminated | rows.truncated
            rows.acting &= self._episodes_left > 0
        return steps

    def allow(self, episodes: Sequence[int]) -> None:
        if self._episodes_left is not None:
            # Copies cannot pause, so those with no episodes left kept stepping.
            if self.source.seeds_episodes:
                self._begin_seeded_round()
            else:
                self._reset_all()
        self._episodes_left = np.array(episodes, np.int64)
        self._rows.acting &= self._episodes_left > 0

    @property
    def playing(self) -> bool:
        return self._episodes_left is None or bool(self._episodes_left.any())

    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        self._seed = seeds[0]
        seed = self._seed_for_reset()
        if self.source.instance is not None and keeps_autoresets(self._env):
            # Some copies may have an autoreset pending from the user's own steps. A step clears it.
            self._reset_all(seed)
            actions = self._actions.argmax(self._rows.steps.masks)
            _, _, terminated, truncated, _ = self._env.step(self._actions.decode_batch(actions))
            self._ended[:] = terminated | truncated
        if calls:  # reset first: the calls were first made after a reset, and may need one
            self._reset_all(seed)
        for call in calls:
            self.call(call)
        earlier = generators_of(unwrapped(self._env))
        self._reset_all(seed)
        self._generators = [g for g in generators_of(unwrapped(self._env)) if g not in earlier]
        return list(range(len(self.copies)))

    def call(self, call: EnvCall) -> list[Any]:
        """A vector environment that holds no scalar environments is called once, as a whole."""
        base = unwrapped(self._env)
        if isinstance(base, SyncVectorEnv):
            return [call.make(scalar_env) for scalar_env in base.envs]
        if isinstance(base, AsyncVectorEnv) and all(base.call("has_wrapper_attr", call.name)):
            positional, keywords = decode(call.arguments)
            return [Answer(value, None) for value in base.call(call.name, *positional, **keywords)]
        return [call.make(self._env)]

    def close(self) -> None:
        if self._unlimited_copies:
            self._env.unwrapped.envs = self._unlimited_copies
        super().close()

    def raw_observation(self, policy: str, row: int) -> Any:
        if not self._observations.candidates:
            return _of_row(self._raw, row, by_leaf=True)
        # A batch of Sequences is a tuple with an entry for each copy, and not one for each part.
        context = {key: part for key, part in self._raw.items() if key != CANDIDATES_KEY}
        candidates = self._raw[CANDIDATES_KEY][row]
        return {**_of_row(context, row, by_leaf=True), CANDIDATES_KEY: candidates}

    def _begin_seeded_round(self) -> None:
        """Restart the random generators, and reset. A seed in `reset` might send the copies back to
        the first of a list of cases."""
        self._seed += len(self.copies)
        GlobalStreams(self._seed).reseed(self._seed)
        if isinstance(base := unwrapped(self._env), SyncVectorEnv | AsyncVectorEnv):
            seeds = range(self._seed, self._seed + len(self.copies))
            base.set_attr("np_random", [np.random.default_rng(seed) for seed in seeds])
        elif is_envpool(base):  # its generators are out of Python's reach
            return self._reset_all(self._seed_for_reset())
        else:
            restart_generators(base, self._generators, self._seed)
        with seeded_entropy(self._seed):
            self._reset_all()

    def _seed_for_reset(self) -> int | None:
        """The seed to pass to `reset`. EnvPool would ignore it, so its pool is replaced instead."""
        if is_envpool(unwrapped(self._env)) and self.source.instance is None:
            self._env = self.envs[0] = reseed_envpool(self._env, self._seed)
            return None
        return self._seed

    def _record_infos(self, info: dict[str, Any]) -> None:
        rows = self._rows
        ended = rows.terminated | rows.truncated
        for row in np.flatnonzero(rows.acting if rows.infos.every_step else ended).tolist():
            row_info = _info_of_row(info, row, len(ended))
            if ended[row]:
                rows.infos.finish(row, row_info.get("final_info", row_info))
            else:
                rows.infos.add(row, row_info)

    def _check_guessed_mode(self, info: dict[str, Any]) -> None:
        """With no declared mode, NEXT_STEP is assumed until a step's outcome contradicts it."""
        rows = self._rows
        ends_now = rows.terminated | rows.truncated
        if (ends_now & rows.acting).any() and _FINAL_KEYS & info.keys():
            self._mode, self._mode_is_guessed = AutoresetMode.SAME_STEP, False
        elif ((ends_now | (rows.rewards != 0)) & self._ended).any():
            raise EnvError(
                "step() gave a reward or an ending just after an episode had ended, so it does not "
                f"spend that step on a reset, as Gymnasium's default mode does. {_DECLARE}"
            )
        elif ends_now.any() and not self._warned:
            self._warned = True
            self.notices.append(
                f"{self.source.name} declares no {_MODE}, so the step after an ending is taken to "
                f"be a reset, and is not learned from. {_DECLARE}"
            )

    def _reset(self, **arguments: Any) -> None:
        try:
            observations, info = read_reset(call_reset(self._env, **arguments), batched=True)
            self._show(observations, _as_dict(info))
        except EnvError as error:
            raise EnvError(f"{self.source.name}: {error}") from None

    def _reset_all(self, seed: int | None = None) -> None:
        cancel_autoresets(self._env, self._ended)
        self._ended.fill(False)
        self._reset(seed=seed)
        self._rows.acting.fill(True)
        self._lengths.fill(0)
        self._rows.infos.forget(_ALL)
        self.heartbeat(0)

    def _reset_some(self, which: Flags) -> None:
        if not self._resets_singly:
            return self._reset_all()
        rows = self._rows
        # The reset's info has no masks for the other copies, so their rows are saved and put back.
        remaining = rows.steps.bytes[~which]
        self._reset(options={"reset_mask": which})
        rows.steps.bytes[~which] = remaining
        rows.acting[which] = True
        self._lengths[which] = 0

    def _truncate_overdue(self, time_limit: int) -> Flags:
        """Truncate the episodes that have reached the limit, and return a flag for each copy to
        reset. If copies cannot be reset singly, all running episodes are truncated together."""
        rows = self._rows
        running = rows.acting & ~self._ended
        overdue: Flags = running & (self._lengths >= time_limit)
        if overdue.any():
            if not self._resets_singly:
                overdue = running
            rows.truncated |= overdue
            rows.finals.bytes[overdue] = rows.steps.bytes[overdue]
        return overdue

    def _keep_final_observations(self, observations: Any, info: dict[str, Any]) -> None:
        rows = self._rows
        needs_mask = rows.steps.masks_padding and not self._observations.has_mask
        if self._mode is not AutoresetMode.SAME_STEP:
            readable = rows.truncated
            if needs_mask:
                masks, has_mask = self._find_masks(observations, info)
                readable = readable & (masks is not None if has_mask is None else has_mask)
            rows.finals.bytes[readable] = rows.steps.bytes[readable]
            return
        keys = _FINAL_KEYS & info.keys()
        if not keys:
            raise EnvError(
                f"{self.source.name} resets in the same step, but truncated an episode without "
                'its final observation. Put that in info["final_obs"].'
            )
        for row in np.flatnonzero(rows.truncated).tolist():
            last_info = _info_of_row(info, row, len(self.copies)).get("final_info") or {}
            if (mask := last_info.get(MASK_KEY)) is not None or not needs_mask:
                rows.finals.write_final(row, _of_row(info[min(keys)], row), mask)

    def _show(self, observations: Any, info: dict[str, Any]) -> None:
        self._raw = observations
        self._observations.write(observations, self._rows.steps.inputs, _ALL)
        if self._observations.candidates:
            self._show_candidates(observations, *self._find_masks(observations, info))
        elif self._actions.logits:
            self._show_masks(*self._find_masks(observations, info))

    def _find_masks(self, observations: Any, info: dict[str, Any]) -> tuple[Any, Flags | None]:
        """The copies' masks or None, and if only some copies have one, a flag for each copy."""
        if self._observations.has_mask:
            return observations[MASK_KEY], None
        if MASK_KEY in info:
            return info[MASK_KEY], info.get(f"_{MASK_KEY}")
        return self._ask_for_masks() if self._ask_for_masks else None, None

    def _show_candidates(self, observations: Any, masks: Any, has_mask: Flags | None) -> None:
        steps, part = self._rows.steps, self._observations.parts[-1]
        batch: Any = observations.get(CANDIDATES_KEY) if isinstance(observations, Mapping) else None
        if not (hasattr(batch, "__len__") and len(batch) == len(self.copies)):
            raise EnvError(
                f"The observations need the key {CANDIDATES_KEY!r}, with the rows of each of the "
                f"{len(self.copies)} copies."
            )
        is_padded = isinstance(batch, np.ndarray) and batch.shape[1:] == part.leaf.space.shape
        if is_padded and batch.dtype.kind in "biuf":  # all copies at once, as there may be many
            steps.inputs.features[:, part.columns] = batch.reshape(len(batch), -1)
            steps.masks.fill(True)
            self._show_masks(masks, has_mask)
            steps.erase_illegal_rows(_ALL)
            return
        for row, rows in enumerate(batch):
            is_masked = masks is not None and (has_mask is None or has_mask[row])
            steps.write_candidates(row, {CANDIDATES_KEY: rows}, masks[row] if is_masked else None)

    def _show_masks(self, masks: Any, has_mask: Flags | None) -> None:
        steps = self._rows.steps
        if masks is None:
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
        if has_mask is not None:
            steps.masks[~has_mask] = True


@kernel()
def _count_steps(
    acted: Flags,
    rewards: NDArray[np.float64],
    terminated: Flags,
    truncated: Flags,
    ended: Flags,
    lengths: NDArray[np.int64],
) -> tuple[int, int]:
    """Update which copies have `ended` and their episodes' `lengths`, and erase the outcomes
    of copies that had not `acted`. Returns the number of steps and of truncations."""
    steps = truncations = 0
    for row in range(len(acted)):
        ended[row] = terminated[row] or truncated[row]
        lengths[row] = 0 if ended[row] else lengths[row] + acted[row]
        if not acted[row]:
            rewards[row], terminated[row], truncated[row] = 0, False, False
        steps += acted[row]
        truncations += truncated[row]
    return steps, truncations


def _as_dict(infos: Any) -> dict[str, Any]:
    """A vector environment's info as one dict, even if it came as a list with a dict per copy."""
    if not isinstance(infos, (list, tuple)):
        return infos or {}
    keys = dict.fromkeys(key for info in infos for key in info)
    joined: dict[str, Any] = {key: [info.get(key) for info in infos] for key in keys}
    return joined | {f"_{key}": np.array([key in info for info in infos]) for key in keys}


def _can_reset_one_copy(env: Any) -> bool:
    env.reset()
    try:
        env.reset(options={"reset_mask": np.arange(env.num_envs) == 0})
    except (AssertionError, ValueError):
        return False
    return True


def _info_of_row(info: dict[str, Any], row: int, copies: int) -> dict[str, Any]:
    """One copy's part of a batched info. Gymnasium's `info["_x"]` flags the copies with an "x"."""
    row_info = {}
    for key, values in info.items():
        present = info.get(f"_{key}")
        absent = isinstance(present, np.ndarray) and present.shape == (copies,) and not present[row]
        if absent or str(key).startswith("_") or key in _FINAL_KEYS:
            continue
        if isinstance(values, dict):
            row_info[key] = _info_of_row(values, row, copies)
        elif not (isinstance(values, list | tuple) or np.ndim(values)):
            row_info[key] = values
        elif len(values) == copies:
            row_info[key] = values[row]
    return row_info


def _of_row(batch: Any, row: int, by_leaf: bool = False) -> Any:
    """One copy's part of a batch. With `by_leaf`, as in observations, a tuple holds one batch for
    each of its parts. Otherwise, as in infos, a tuple has one entry for each copy."""
    if isinstance(batch, dict):
        return {k: _of_row(part, row, by_leaf) for k, part in batch.items() if str(k)[:1] != "_"}
    if by_leaf and isinstance(batch, tuple):
        return tuple(_of_row(part, row, by_leaf) for part in batch)
    return batch[row]


def _mask_method(env: Any, holds_scalars: bool) -> Callable[[], Any] | None:
    base = unwrapped(env)
    if holds_scalars and all(base.call("has_wrapper_attr", "action_masks")):
        return lambda: base.call("action_masks")
    return getattr(env, "action_masks", getattr(base, "action_masks", None))
