"""Finding Gymnasium's wrappers that rescale by running statistics, which no policy file holds."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

# Each wrapper, scalar or vector, is known by the attribute that has its statistics.
_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_RUNNING = "update_running_mean"
_HARM = {
    "NormalizeObservation": "a saved policy would not get the observations that it was trained on",
    "NormalizeReward": "returns would not be in the environment's units, nor in any fixed ones",
}


def running_normalizers(env: Any) -> tuple[str, ...]:
    """Their names, from any layer. A frozen one is a fixed function, and does not count."""
    found: list[str] = []
    while isinstance(getattr(env, "__dict__", None), dict):
        if getattr(type(env), _RUNNING, None) and getattr(env, _RUNNING):
            found += [name for key, name in _WRAPPERS.items() if key in vars(env)]
        if isinstance(env, SyncVectorEnv):
            found += [name for own in env.envs for name in running_normalizers(own)]
        if isinstance(env, AsyncVectorEnv) and _all_have(env, _RUNNING):
            running = any(env.get_attr(_RUNNING))
            found += [name for key, name in _WRAPPERS.items() if running and _all_have(env, key)]
        if getattr(env, "unwrapped", env) is env:
            break
        env = vars(env).get("env")
    return tuple(dict.fromkeys(found))


def explain_normalizers(env_name: str, wrappers: tuple[str, ...]) -> str:
    return (
        f"{env_name} has Gymnasium's {' and '.join(wrappers)}, whose running statistics no policy "
        f"or checkpoint holds, so {', and '.join(_HARM[name] for name in wrappers)}. Take that "
        "out, with any clipping that relies on it: Paceline standardises observations and returns "
        f"itself. Or give it fixed statistics, and set {_RUNNING} to False."
    )


def _all_have(env: AsyncVectorEnv, name: str) -> bool:
    return all(env.call("has_wrapper_attr", name))
