"""A policy of every kind of model and action, and a way to call its exported C from Python."""

import ctypes
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from paceline.acting.policy import Policy
from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.data.model_spec import Critics
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.tree import leaves
from paceline.data.weights import FEATURE_LIMIT, Scaling, Weights
from paceline.engines.models import initial_parameters, make_spec, with_layers
from paceline.options import ModelOptions

from benchmarks import ROOT, BenchmarkError

SOURCES = ROOT / "benchmarks" / "c"
RUNTIME = ROOT / "src" / "paceline" / "include"
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion")


class Kind(NamedTuple):
    observations: spaces.Space
    actions: spaces.Space
    distribution: str = "CategoricalGaussian"
    options: dict[str, Any] = {}  # noqa: RUF012


_PLAIN = Box(-3, 3, (6,))
_FAR = Box(1.7e9, 1.7e9 + 86_400, (2,), np.float64)  # times of one day
_NESTED = Dict(
    [
        ("when", _FAR),
        ("cell", Discrete(4, start=-2)),
        ("parts", Tuple([MultiDiscrete([3, 2], start=[1, -1]), MultiBinary(3)])),
        ("counts", Box(0, 9, (2, 2), np.int32)),
    ]
)
_MIXED = Dict(
    [
        ("force", Box(np.float32([-np.inf, 0, 5]), np.float32([np.inf, np.inf, 5.5]))),
        ("gear", Discrete(3, start=-1)),
        ("order", Box(-9, 9, (2,), np.int32)),
        ("switches", Tuple([MultiDiscrete([3, 2], start=[2, 0]), MultiBinary(2)])),
    ]
)
_TABLE = Dict(
    numbers=Columns(["temp", "feed"], Box(20, 90, (2,))), shop=Categories(["a", "b", "c"])
)
_ROWS = Dict(user=_PLAIN, day=Discrete(3), candidates=spaces.Sequence(Box(-3, 3, (4,)), stack=True))
_BRANCHES, _CONTROLS = MultiDiscrete([3, 4, 2], start=[0, 1, -1]), Box(-2, 2, (3,))
_GRIDS = Dict(
    [
        ("turn", Discrete(2)),
        ("frames", Box(0, 9, (2, 3, 4, 2), np.uint8)),
        ("codes", MultiDiscrete(np.full((3, 3), 3))),
        ("speed", _PLAIN),
    ]
)
_CANDIDATES = {"model": "candidates"}

KINDS = {
    "ppo, choices": Kind(_PLAIN, Discrete(5, start=2)),
    "ppo, controls": Kind(_PLAIN, _CONTROLS),
    "ppo, nested spaces": Kind(_NESTED, _MIXED, options={"activation": "relu"}),
    "ppo, layer norm": Kind(_PLAIN, _MIXED, options={"layer_norm": True, "hidden": (85, 23)}),
    "lstm": Kind(_NESTED, _MIXED, options={"model": "lstm"}),
    "lstm, layer norm": Kind(_PLAIN, _CONTROLS, options={"model": "lstm", "layer_norm": True}),
    "grid": Kind(_GRIDS, _MIXED, options={"model": "grid", "filters": (3, 2)}),
    "sac": Kind(
        _PLAIN, Tuple([_CONTROLS, _MIXED["order"]]), "SquashedGaussian", {"activation": "relu"}
    ),
    "dqn": Kind(_PLAIN, _BRANCHES, "EpsilonGreedy"),
    "dqn, joint": Kind(_PLAIN, _BRANCHES, "JointEpsilonGreedy"),
    "bandit, a log's columns": Kind(_TABLE, Categories(["x", "y", "z"]), "InverseGap"),
    "bandit, joint": Kind(_PLAIN, _BRANCHES, "JointInverseGap"),
    "candidates, ppo": Kind(_ROWS, Discrete(6, start=1), options=_CANDIDATES),
    "candidates, dqn": Kind(
        _ROWS, Discrete(6), "EpsilonGreedy", _CANDIDATES | {"layer_norm": True}
    ),
    "candidates, bandit": Kind(
        Dict(candidates=Box(-3, 3, (5, 2))), Discrete(5), "InverseGap", _CANDIDATES
    ),
}


def random_policy(kind: Kind, seed: int = 0) -> PolicyState:
    """Every weight is disturbed, so that no bias is 0 and the outputs are as large as trained."""
    random, options = np.random.default_rng(seed), ModelOptions(**{"model": "mlp"} | kind.options)
    critics = (
        Critics(2, reads_action=True) if kind.distribution == "SquashedGaussian" else Critics()
    )
    spec = with_layers(make_spec(("agent",), *kind[:2], options, 0, kind.distribution, critics))
    parameters = initial_parameters(spec, seed) + random.normal(0, 0.1, spec.layers.size)
    for name, value in {"epsilon": 0.2, "sharpness": 12}.items():
        parameters[spec.layers.parameters.get(name, slice(0))] = value
    low, high = np.zeros((2, spec.observations.features))
    for part in spec.observations.parts:
        if part.codes is None and not part.is_image:
            low[part.columns], high[part.columns] = part.leaf.bounds().clip(-1e10, 1e10)
    tracked = spec.observations.continuous_columns() & spec.plain_features & (high > low)
    scaling = np.where(
        tracked,
        [(low + high) / 2, 3 / np.maximum(high - low, 1e-9), np.full(len(low), FEATURE_LIMIT)],
        [[0], [1], [np.inf]],
    )[:, : spec.scaled_features].astype(np.float32)
    weights = Weights(7, parameters.astype(np.float32), Scaling(*scaling), (0.5, 2.0))
    return PolicyState(spec, weights, masked=False)


def as_policy(state: PolicyState) -> Policy:
    return Policy(PolicyFile({"agent": state}, None))


def situations(state: PolicyState, count: int, seed: int = 0) -> list[tuple[Any, Any]]:
    """Observations with masks, of which half are None. Some lie beyond the normaliser's limit,
    where rows of candidates get equal scores, and some have more rows than training had."""
    spec, random, drawn = state.spec, np.random.default_rng(seed), []
    space = spec.observations.space
    space.seed(seed)
    for number in range(count):
        observation, sizes, is_far = space.sample(), spec.actions.branches, number % 10 == 9
        if spec.scores_rows:
            sizes = random.integers(1, 40, 1)
            rows = random.uniform(-3, 3, (sizes[0], spec.candidate_rows.width))
            observation["candidates"] = np.float32(rows * (1e3 if is_far else 1))
        elif is_far and isinstance(space, Box) and space.dtype.kind == "f":
            observation = observation * 30
        mask = random.random(sizes.sum()) < 0.6
        mask[sizes.cumsum() - 1 - random.integers(sizes)] = True
        drawn.append((observation, mask if number % 2 and mask.size else None))
    return drawn


def flatten(space: spaces.Space, value: Any) -> np.ndarray:
    """A value as the header's comment lays it out: leaf after leaf, with candidates last."""
    rows = []
    if isinstance(space, Dict) and "candidates" in space.spaces:
        rows = [np.ravel(value["candidates"])]
        space = Dict([item for item in space.items() if item[0] != "candidates"])
    return np.concatenate([*(leaf.read(value) for leaf in leaves(space)), *rows], dtype=np.float32)


def build(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(f"{' '.join(done.args)} failed:\n{done.stderr[:4000]}")


class RefusedError(Exception):
    """The argument is the code that C returned."""


class Exported:
    """A policy's exported header, compiled in `folder`. Its methods take C's flat arrays."""

    def __init__(self, state: PolicyState, folder: Path, compiler: Sequence[str]) -> None:
        folder.mkdir(parents=True)
        as_policy(state).export_c(folder / "policy.h")
        library, source = folder.absolute() / "policy.so", SOURCES / "bindings.c"
        build(*compiler, *STRICT, "-shared", "-fPIC", "-I", folder, source, "-o", library, "-lm")
        self.library, self.spec = ctypes.CDLL(str(library)), state.spec
        self.memory = np.zeros(state.spec.rnn_size, np.float32)

    def act(self, observation: Any, mask: Any = None) -> np.ndarray:
        action = np.zeros(self.spec.actions.width, np.float32)
        self.call("act", observation, mask, action)
        return action

    def sample(self, observation: Any, mask: Any, random: np.ndarray) -> tuple[np.ndarray, float]:
        """`random` is an array of one uint64, which moves on."""
        action, log_probability = (np.zeros(n, np.float32) for n in (self.spec.actions.width, 1))
        self.call("sample", observation, mask, random, action, log_probability)
        return action, float(log_probability[0])

    def probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        results = np.zeros(self._rows(observation) or self.spec.actions.logits, np.float32)
        self.call("probabilities", observation, mask, results)
        return results

    def call(self, function: str, observation: Any, mask: Any, *results: np.ndarray) -> None:
        rows, mask = self._rows(observation), None if mask is None else np.uint8(mask)
        step = np.float32(observation), mask, self.memory, rows, np.zeros(rows, np.float32)
        if code := getattr(self.library, function)(*map(_argument, (*step, *results))):
            raise RefusedError(code)

    def _rows(self, observation: Any) -> int:
        if not self.spec.scores_rows:
            return 0
        context = sum(part.leaf.size for part in self.spec.observations.parts[:-1])
        return (len(observation) - context) // self.spec.candidate_rows.width


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_size_t(value) if isinstance(value, int) else value


def compare(state: PolicyState, exported: Exported, count: int) -> tuple[int, float, float]:
    """How many likeliest actions differ from Python's in a whole number, and the largest errors of
    a control and of a probability. A recurrent policy plays episodes of 50 steps."""
    spec, policy = state.spec, as_policy(state)
    whole = np.array([part.whole_numbers for part in spec.actions.parts for _ in part.mapping.T])
    differing, control_error, probability_error = 0, 0.0, 0.0
    for number, (observation, mask) in enumerate(situations(state, count)):
        if number % 50 == 0:
            policy.reset()
            exported.memory[:] = 0
        flat = flatten(spec.observations.space, observation)
        if spec.actions.logits:
            gaps = exported.probabilities(flat, mask) - policy.probabilities(observation, mask)
            probability_error = max(probability_error, np.abs(gaps).max())
        gaps = exported.act(flat, mask) - flatten(spec.actions.space, policy.act(observation, mask))
        differing += bool(gaps[whole].any())
        control_error = max(control_error, np.abs(gaps[~whole]).max(initial=0))
    return differing, float(control_error), float(probability_error)
