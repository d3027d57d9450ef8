"""Logs of episodes, players to judge from them, and what those players really earn."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import paceline

from benchmarks.applied import admission, battery, inventory, maintenance, pricing, routing
from benchmarks.common.plant import Tank
from benchmarks.common.step_logs import play

Rule = Callable[..., Any]
TRUE_EPISODES, TRUE_SEED = 400, 1_000_000


@dataclass(frozen=True)
class Case:
    """One log, and the players that are judged from it.

    `noise` is the deviation of what the logger adds to a continuous action, or the share of its
    choices that it makes at random.
    """

    env: Callable[[], gymnasium.Env]
    logger: Rule
    noise: float
    players: dict[str, Rule | str]
    length: int = 100  # after which the log cuts an episode off
    gamma: float = 0.95
    rows: int = 20_000

    def explorer(self, seed: int, rule: Rule | str | None = None) -> Rule:
        """The logger with its noise, or with `rule` a player without any, given obs and mask."""
        space, rng = self.env().action_space, np.random.default_rng(seed)
        noise = self.noise if rule is None else 0.0
        choose = rule or self.logger
        takes_mask = callable(choose) and "mask" in inspect.signature(choose).parameters

        def act(obs, mask):
            if isinstance(space, gymnasium.spaces.Box):
                if choose == "random":
                    return rng.uniform(space.low, space.high)
                return np.clip(
                    choose(obs) + rng.normal(0, noise, space.shape), space.low, space.high
                )
            if choose == "random" or rng.random() < noise:
                return rng.integers(space.n) if mask is None else rng.choice(np.flatnonzero(mask))
            return choose(obs, mask) if takes_mask else choose(obs)

        return act

    def log(self, seed: int) -> "paceline.Log":
        env = _CutOff(self.env(), self.length)
        steps = play(env, self.explorer(seed), self.rows, seed)
        table = {name: steps[name] for name in ("episode", "reward", "terminated")}
        roles = {name: name for name in table}
        for role, field in (("observation", "obs"), ("action", "action"), ("mask", "mask")):
            columns = steps[field].reshape(len(steps[field]), -1).T
            table |= (named := {f"{field}{i}": column for i, column in enumerate(columns)})
            roles[role] = list(named) or None
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        return paceline.read_log(table, **roles, **spaces)

    def truth(self, rule: Rule | str | None = None) -> float:
        """The mean discounted return of a player, or else of the logger, with no time limit."""
        length = math.ceil(math.log(0.03) / math.log(self.gamma))
        env, act = _CutOff(self.env(), length), self.explorer(TRUE_SEED, rule)
        steps, returns = play(env, act, TRUE_EPISODES * length, TRUE_SEED), []
        discounts, lasts = self.gamma ** np.arange(length + 1), np.flatnonzero(steps["last"])
        for rewards, last in zip(np.split(steps["reward"], lasts[:-1] + 1), lasts, strict=True):
            returns.append(discounts[: len(rewards)] @ rewards)
            if not steps["terminated"][last]:  # The last 3% of the return goes on at the same rate.
                returns[-1] += discounts[-1] / (1 - self.gamma) * rewards[-length // 4 :].mean()
        return float(np.mean(returns))


class _CutOff(gymnasium.Wrapper):
    """Truncates after `length` steps, even if the environment would do so sooner."""

    def __init__(self, env: gymnasium.Env, length: int) -> None:
        super().__init__(env)
        self._length = self._left = length

    def reset(self, **keywords):
        self._left = self._length
        return self.env.reset(**keywords)

    def step(self, action):
        obs, reward, terminated, _, info = self.env.step(action)
        self._left -= 1
        return obs, reward, terminated, not self._left, info


def _gym(name: str) -> Callable[[], gymnasium.Env]:
    return lambda: gymnasium.make(name).unwrapped


def _valve(gain: float, bias: float = 50.0) -> Rule:
    return lambda obs: [min(max(bias + gain * (obs[3] - obs[0]), 0.0), 100.0)]


def _balance(*gains: float) -> Rule:
    return lambda obs: int(np.dot(gains, obs) > 0)


def _swing(pump: float, hold: float) -> Rule:
    def rule(obs):
        cos, sin, speed = map(float, obs)
        energy = speed**2 / 30 + cos - 1
        torque = -hold * sin - hold / 5 * speed if cos > 0.85 else -pump * speed * energy
        return [min(max(torque, -2.0), 2.0)]

    return rule


def _lake(moves: str) -> Rule:
    return lambda obs: "<v>^".index(moves[obs])


def _push(sign: int, column: int) -> Rule:
    return lambda obs: 2 * int(sign * obs[column] > 0)


def _some(players: dict[str, Rule], *names: str) -> dict[str, Rule]:
    return {name: players[name] for name in names}


_VALVES = {
    "no noise": _valve(1),
    "gain 2": _valve(2),
    "gain 4": _valve(4),
    "3 more": _valve(1, 53),
    "reversed": _valve(-1),
    "wide open": _valve(0, 100),
}
_stock, _trunk = inventory.base_stock, admission.trunk_reservation
_queue, _markdown = routing.weighted_shortest_queue, pricing.markdown_by_cover
_trade = battery.price_thresholds

TUNING = {
    "plant, noise 3": Case(Tank, _valve(1), 3, _VALVES, gamma=0.99),
    "plant, noise 10": Case(Tank, _valve(1), 10, _VALVES | {"random": "random"}),
    "inventory": Case(
        inventory.Inventory,
        _stock(30),
        0.3,
        {f"level {level}": _stock(level) for level in (0, 15, 25, 30, 40)} | {"random": "random"},
    ),
    "CartPole": Case(
        _gym("CartPole-v1"),
        _balance(0, 0, 1, 0.3),
        0.5,
        {
            "no noise": _balance(0, 0, 1, 0.3),
            "centring": _balance(0.03, 0.1, 1, 0.3),
            "angle only": _balance(0, 0, 1, 0),
            "left": lambda obs: 0,
            "random": "random",
        },
        length=500,
        gamma=0.99,
    ),
    "admission": Case(
        admission.Admission,
        _trunk(4, 0),
        0.2,
        {"best": _trunk(11, 2), "accept": _trunk(0, 0), "refuse": _trunk(20, 20)},
        gamma=0.98,
    ),
    "Pendulum": Case(
        _gym("Pendulum-v1"),
        _swing(0.5, 6),
        0.8,
        {
            "no noise": _swing(0.5, 6),
            "firm": _swing(3, 10),
            "idle": _swing(0, 0),
            "brake": _swing(-1, 6),
        },
        gamma=0.97,
    ),
    "FrozenLake": Case(
        _gym("FrozenLake-v1"),
        _lake("<^^^<<<<^v<<<>v<"),
        0.3,
        {"best": _lake("<^^^<<<<^v<<<>v<"), "down": _lake("v" * 16), "random": "random"},
        gamma=0.99,
    ),
}

# No constant of `estimate` was chosen on these logs.
SET_ASIDE = {
    "plant, no noise": Case(Tank, _valve(1), 0, _some(_VALVES, "no noise", "gain 2", "wide open")),
    "plant, noise 20": Case(
        Tank, _valve(2), 20, _some(_VALVES, "gain 4", "3 more", "reversed") | {"shut": _valve(0, 0)}
    ),
    "routing": Case(
        routing.Routing,
        _queue(1, 0),
        0.3,
        {
            "best": _queue(0.5, 0.75),
            "shortest": _queue(1, 0),
            "fastest": lambda obs: 0,
            "slowest": lambda obs: 3,
            "random": "random",
        },
    ),
    "pricing": Case(
        pricing.Pricing,
        _markdown(40, 0.1, 0.2),
        8,
        {
            "best": _markdown(50, 0.2, 0.35),
            "flat": _markdown(35, 0, 0),
            "cheap": _markdown(15, 0, 0),
            "dear": _markdown(70, 0, 0),
        },
        gamma=0.99,
    ),
    "maintenance": Case(
        lambda: maintenance.Maintenance(charge_risk=True),
        maintenance.wear_limit(70),
        0.03,
        {f"limit {limit}": maintenance.wear_limit(limit) for limit in (5, 46, 60, 101)},
        gamma=0.98,
    ),
    "battery": Case(
        battery.Battery,
        _trade(25, 30),
        0.2,
        {"best": _trade(15, 20), "eager": _trade(0, 0), "idle": lambda obs: 0, "random": "random"},
        length=battery.WEEK,
        gamma=0.98,
    ),
    "Acrobot": Case(
        _gym("Acrobot-v1"),
        _push(1, 5),
        0.5,
        {"no noise": _push(1, 5), "hip": _push(-1, 4), "reversed": _push(-1, 5)},
        length=500,
        gamma=0.97,
    ),
}
