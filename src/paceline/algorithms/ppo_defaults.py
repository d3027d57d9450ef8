"""The defaults of PPO and its relatives, from a task's kind, spaces and step budget."""

from collections import ChainMap
from typing import Any

from paceline.algorithms.base import TaskTraits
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
# Self-play narrows to a few lines of play, and forgets the rest, unless it keeps exploring.
TURNS = {"ent_coef": 0.2}
# A game's result says little about each move, so more epochs on a batch would only fit its noise.
LONG_GAME_STEPS = 2_000_000
LONG_GAME = {"hidden": (256, 256), "num_envs": 64, "epochs": 2, "lr": 1e-3, "ent_coef": 0.4}
# With many agents, gamma and lam get no default, and adapt to the episode length: see horizon.py.
ONE_AGENT = {"gamma": 0.99, "lam": 0.95}
MANY_AGENTS = {
    "hidden": (128, 128),
    "activation": "relu",
    "epochs": 5,
    "minibatch_size": 512,
    "lr": 2e-3,
    "vf_lr": 2e-3,
}
# A short run needs frequent updates. A long one can afford large batches, which tolerate a high lr.
SHORT_RUN_STEPS, LONG_RUN_STEPS = 200_000, 3_000_000
SHORT_RUN = {"rollout_len": 64, "minibatch_size": 128, "lr": 1e-3}
LONG_RUN = {"num_envs": 32, "rollout_len": 256, "minibatch_size": 512, "lr": 1e-3}
# For continuous control. At a higher learning rate, a robot's policy collapses onto the first
# posture that does not fall over. With a gamma of 0.995 it learns sooner not to fall, but the added
# noise hides the small costs of jerky control. A long run has time for those, so uses 0.99.
CONTROLS, LONG_RUN_OF_CONTROLS = {"lr": 4e-4, "gamma": 0.995}, {"lr": 4e-4, "gamma": 0.99}
# For discrete actions. At a gamma of 0.99, merely delaying a failure scores almost like success.
CHOICES = {"gamma": 0.997, "lam": 0.97}


def choose_defaults(
    task: TaskTraits, *, whole_episodes: bool, remote: bool, lr: float | None
) -> dict[str, Any]:
    """Merge the defaults of every rule that applies, where earlier rules win over later ones.
    `lr` is the learning rate that the user gave, if any."""
    plain = task.model == "mlp" and not (task.kind.many_agents or whole_episodes)
    # A server ignores `steps`: it is often arbitrary, and more frequent updates make data staler.
    budgeted = plain and not remote
    long_run = budgeted and task.steps >= LONG_RUN_STEPS
    continuous, turns = task.gaussians > 0, task.kind is Kind.TURNS
    rules: list[tuple[bool, dict[str, Any]]] = [
        (whole_episodes, WHOLE_EPISODES),
        (whole_episodes, {"num_envs": min(task.episodes_per_update, 16)}),
        (lr is not None, {"vf_lr": lr}),
        (task.model == "cnn", IMAGES),
        (continuous, {"ent_coef": 0.0}),  # a bonus would widen a Gaussian without end
        (turns and task.steps >= LONG_GAME_STEPS and not remote, LONG_GAME),
        (turns, TURNS),
        (task.kind.many_agents, MANY_AGENTS),
        (budgeted and task.steps <= SHORT_RUN_STEPS, SHORT_RUN),
        (long_run and continuous, LONG_RUN_OF_CONTROLS),
        (long_run, LONG_RUN),
        (not continuous, {"noise_exponent": 0.0}),  # otherwise adaptive: see exploration.py
        (plain, CONTROLS if continuous else CHOICES),
        (not task.kind.many_agents, ONE_AGENT),
    ]
    return dict(ChainMap(*(defaults for applies, defaults in rules if applies)))
