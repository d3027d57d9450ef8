"""The defaults that follow from a task's kind, spaces and step budget, and never its name."""

from collections.abc import Iterable
from typing import Any

from paceline.config import Options
from paceline.envs.task import Kind
from paceline.learning.algorithms import Algorithm
from paceline.spaces import ActionLayout, ObservationLayout
from paceline.spaces.tree import Space

# One gradient step an update, so it has to be a long one.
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
TURNS = {"ent_coef": 0.2, "gamma": 0.95, "lam": 0.8}
# The others' exploration is noise in every agent's return, and a short horizon lets in less.
MANY_AGENTS = {
    "gamma": 0.9,
    "lam": 0.7,
    "hidden": (128, 128),
    "activation": "relu",
    "epochs": 5,
    "minibatch_size": 512,
    "lr": 2e-3,
    "vf_lr": 2e-3,
}
# A short run needs frequent updates. A long one can afford large batches, which bear a high rate.
SHORT_RUN_STEPS, LONG_RUN_STEPS = 200_000, 3_000_000
SHORT_RUN = {"rollout_len": 64, "minibatch_size": 128, "lr": 1e-3}
LONG_RUN = {"num_envs": 32, "rollout_len": 256, "minibatch_size": 512, "lr": 1e-3}
# At a higher rate the Gaussians narrow around the first posture that does not fall over. The
# longer horizon teaches sooner not to fall, but its noise hides the small costs of rough control,
# which a long run has the time to remove.
CONTROLS, LONG_RUN_OF_CONTROLS = {"lr": 4e-4, "gamma": 0.995}, {"gamma": 0.99}
# At a discount of 0.99, putting off a risky ending for ever looks nearly as good as a success.
CHOICES = {"gamma": 0.997, "lam": 0.97}


def with_task_defaults(
    options: Options,
    algorithm: Algorithm,
    spaces: Iterable[tuple[Space, Space]],
    kind: Kind = Kind.SCALAR,
) -> Options:
    """Earlier rules win over later ones, and the user over all."""
    agents = list(spaces)
    has_images = any(ObservationLayout(seen, keep_images=True).pixels for seen, _ in agents)
    continuous = any(ActionLayout(actions).gaussians for _, actions in agents)

    own = Options.parse(algorithm.defaults)
    options = options.with_defaults(**{name: getattr(own, name) for name in own.model_fields_set})
    options = options.with_defaults(model="cnn" if has_images else "mlp")
    many_agents = kind in (Kind.TURNS, Kind.PARALLEL)
    plain = options.model == "mlp" and not (many_agents or algorithm.whole_episodes)
    # A server's budget is often just "long", and smaller updates would only age its data.
    budgeted = plain and not options.remote
    long_run = budgeted and options.steps >= LONG_RUN_STEPS
    rules: list[tuple[bool, dict[str, Any]]] = [
        (algorithm.whole_episodes, WHOLE_EPISODES),
        (algorithm.whole_episodes, {"num_envs": min(options.episodes_per_update, 16)}),
        ("lr" in options.model_fields_set, {"vf_lr": options.lr}),
        (options.model == "cnn", IMAGES),
        (continuous, {"ent_coef": 0.0}),  # a bonus would widen a Gaussian without end
        (kind is Kind.TURNS, TURNS),
        (many_agents, MANY_AGENTS),
        (budgeted and options.steps <= SHORT_RUN_STEPS, SHORT_RUN),
        (long_run, LONG_RUN),
        (long_run and continuous, LONG_RUN_OF_CONTROLS),
        (plain, CONTROLS if continuous else CHOICES),
    ]
    for applies, defaults in rules:
        if applies:
            options = options.with_defaults(**defaults)
    return options
