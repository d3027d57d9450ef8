"""Finding Gymnasium's wrappers that rescale by running statistics, which no policy file holds."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from paceline.envs.api import layers_of

# Each wrapper, scalar or vector, is recognised by the attribute that holds its statistics.
_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_RUNNING = "update_running_mean"
_HARM = {
    "NormalizeObservation": "a saved policy would not get the observations that it was trained on",
    "NormalizeReward": "returns would not be in the environment's units, nor in any fixed ones",
}


def running_normalizers(env: Any) -> tuple[str, ...]:
    """The names of the environment's wrappers that still update running statistics."""
    names: list[str] = []
    for layer in layers_of(env):
        if getattr(type(layer), _RUNNING, None) and getattr(layer, _RUNNING):
            names += [name for key, name in _WRAPPERS.items() if key in vars(layer)]
        if isinstance(layer, SyncVectorEnv):
            names += [name for scalar_env in layer.envs for name in running_normalizers(scalar_env)]
        if isinstance(layer, AsyncVectorEnv) and _all_have(layer, _RUNNING):
            running = any(layer.get_attr(_RUNNING))
            names += [name for key, name in _WRAPPERS.items() if running and _all_have(layer, key)]
    return tuple(dict.fromkeys(names))


def explain_normalizers(env_name: str, wrappers: tuple[str, ...]) -> str:
    return (
        f"{env_name} has Gymnasium's {' and '.join(wrappers)}, whose running statistics no policy "
        f"or checkpoint holds, so {', and '.join(_HARM[name] for name in wrappers)}. Take that "
        "out, with any clipping that relies on it: Paceline standardises observations and returns "
        f"itself. Or give it fixed statistics, and set {_RUNNING} to False."
    )


def _all_have(env: AsyncVectorEnv, name: str) -> bool:
    return all(env.call("has_wrapper_attr", name))
