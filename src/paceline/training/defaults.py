"""The defaults that depend on the task. They follow from its spaces and the step budget alone."""

from collections.abc import Iterable

from paceline.config import Options
from paceline.learning.algorithms import Algorithm
from paceline.spaces import ActionLayout, ObservationLayout
from paceline.spaces.tree import Space


def with_task_defaults(
    options: Options, algorithm: Algorithm, spaces: Iterable[tuple[Space, Space]]
) -> Options:
    """Earlier rules win over later ones, and the user over all."""
    agents = list(spaces)
    has_images = any(ObservationLayout(seen, keep_images=True).pixels for seen, _ in agents)
    continuous = any(ActionLayout(actions).gaussians for _, actions in agents)

    options = options.with_defaults(**dict(_given(Options.parse(algorithm.defaults))))
    options = options.with_defaults(model="cnn" if has_images else "mlp")
    if "lr" in options.model_fields_set and not algorithm.whole_episodes:
        options = options.with_defaults(vf_lr=options.lr)
    if algorithm.whole_episodes:
        options = options.with_defaults(
            num_envs=min(options.episodes_per_update, 16),
            epochs=1,
            minibatch_size=None,
            lr=5e-3,
            vf_lr=3e-3,
        )
    if options.model == "cnn":
        options = options.with_defaults(
            hidden=(512,), activation="relu", epochs=4, lr=5e-4, vf_lr=5e-4, num_envs=8
        )
    return options.with_defaults(ent_coef=0.0 if continuous else 0.01)


def _given(options: Options) -> Iterable[tuple[str, object]]:
    return ((name, getattr(options, name)) for name in options.model_fields_set)
