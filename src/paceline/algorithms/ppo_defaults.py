"""The defaults of PPO and its relatives that must be chosen before a run has seen any data.

An option that gets no value here either keeps its declared default or, if it is one of ADAPTIVE in
ppo_options.py, follows the run. No setting of the learner depends on the number of steps, so one
that was tuned on a short run means the same in a long one.
"""

from collections import ChainMap
from typing import Any

from paceline.algorithms.base import TaskTraits
from paceline.algorithms.pace import USUAL_BONUS
from paceline.algorithms.ppo_options import PpoOptions
from paceline.data.model_spec import CANDIDATES_MODEL, GRID_MODEL
from paceline.envs.task import Kind

# REINFORCE takes only one gradient step in each update, so its learning rate is high.
WHOLE_EPISODES = {"epochs": 1, "minibatch_size": None, "lr": 5e-3, "vf_lr": 3e-3}
IMAGES = {
    "hidden": (512,),
    "activation": "relu",
    "num_envs": 8,
    "epochs": 4,
    "lr": 5e-4,
    "vf_lr": 5e-4,
}
# Convolutions make an epoch dear, and a few epochs learn as much from a batch as ten.
GRID = {"hidden": (64,), "activation": "relu", "epochs": 4}
# Where a move is a place on the board, a hidden layer would undo the filters' sharing of lessons.
BOARD = {"hidden": ()}
# Self-play narrows to a few lines of play, and forgets the rest, unless it keeps exploring.
TURNS = {"ent_coef": 0.2}
# A long game's result says little about each move, so more epochs would only fit a batch's noise.
LARGE_BOARD = {"hidden": (256, 256), "num_envs": 64, "epochs": 2, "lr": 1e-3, "ent_coef": 0.4}
# With convolutions the critic sees threats, so advantages can lean on it, and need less exploring.
LARGE_GRID_BOARD = {"lr": 1.5e-3, "vf_lr": 1.5e-3, "lam": 0.6, "ent_coef": 0.3}
_LARGE_BOARD_INPUTS = 64
MANY_AGENTS = {
    "hidden": (128, 128),
    "activation": "relu",
    "epochs": 5,
    "minibatch_size": 512,
    "lr": 2e-3,
    "vf_lr": 2e-3,
}
FIXED_HORIZON = {"gamma": 0.99, "lam": 0.95}
FULL_ROLLOUTS = {"rollout_len": PpoOptions.model_fields["rollout_len"].default}
# A robot with more joints than this that learns in a hurry settles on a worse gait.
_FEW_CONTROLS = 3
# A vector environment steps a hundred copies almost as quickly as a few. But a copy must live
# through several episodes, or the policy meets their later states too seldom.
_STEPS_A_COPY, _MOST_COPIES, _SHORTEST_ROLLOUT = 10_000, 100, 64


def choose_defaults(
    task: TaskTraits, options: PpoOptions, *, whole_episodes: bool
) -> dict[str, Any]:
    """Merge the defaults of every rule that applies, where earlier rules win over later ones."""
    many_agents, turns = task.kind.many_agents, task.kind is Kind.TURNS
    is_vector = task.kind is Kind.VECTOR
    large_board = turns and task.inputs >= _LARGE_BOARD_INPUTS and not options.remote
    rules: list[tuple[bool, dict[str, Any]]] = [
        (whole_episodes, WHOLE_EPISODES),
        (whole_episodes, {"num_envs": min(options.episodes_per_update, 16)}),
        (whole_episodes and not many_agents, FIXED_HORIZON),
        ("lr" in options.model_fields_set, {"vf_lr": options.lr}),
        (task.model == "cnn", IMAGES),
        (is_vector and task.model != "cnn" and not whole_episodes, _more_copies(options)),
        # A bonus would widen a Gaussian without end. For its noise, see exploration.py.
        (True, {"ent_coef": 0.0} if task.gaussians else {"noise_exponent": 0.0}),
        (turns and task.board, BOARD),
        (large_board and task.board, LARGE_GRID_BOARD),
        (large_board, LARGE_BOARD),
        (turns, TURNS),
        (task.model == GRID_MODEL, GRID),
        (many_agents, MANY_AGENTS),
        (many_agents or whole_episodes or task.model == "cnn", {"ent_coef": USUAL_BONUS}),
        (options.remote, {"ent_coef": USUAL_BONUS}),  # live traffic would pay for more exploring
        (not _may_rollouts_grow(task, options) or whole_episodes, FULL_ROLLOUTS),
    ]
    return dict(ChainMap(*(defaults for applies, defaults in rules if applies)))


def _may_rollouts_grow(task: TaskTraits, options: PpoOptions) -> bool:
    """Whether the run begins with short rollouts: see data/growing_rollouts.py."""
    is_plain = task.model in ("mlp", CANDIDATES_MODEL) and not task.kind.many_agents
    # A trained policy needs large batches at once, and a server's small updates would age its data.
    begins_here = options.init_from is None and not options.remote
    return is_plain and begins_here and task.gaussians <= _FEW_CONTROLS


def _more_copies(options: PpoOptions) -> dict[str, Any]:
    """As many copies as the run's steps can feed, unless the user has shaped the rollouts."""
    copies = min(options.steps // _STEPS_A_COPY, _MOST_COPIES)
    if options.model_fields_set & {"num_envs", "rollout_len"} or copies <= options.num_envs:
        return {}
    rollout_len = max(options.num_envs * options.rollout_len // copies, _SHORTEST_ROLLOUT)
    return {"num_envs": copies, "rollout_len": rollout_len}
