"""The work that every contender is given, at these sizes."""

from dataclasses import dataclass

import gymnasium

PONG = "ALE/Pong-v5"
SPREAD = "mpe2:mpe/simple_spread-v4"


@dataclass(frozen=True)
class Workload:
    """PPO with no KL stop. An `mlp` is a separate actor and critic; a `cnn` is the Nature CNN,
    shared by the two."""

    env_id: str
    num_envs: int
    rollout_len: int
    epochs: int
    minibatch_size: int
    hidden: tuple[int, ...]
    model: str = "mlp"
    activation: str = "tanh"
    algo: str = "ppo"

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_len

    def workers_for(self, cores: int) -> int:
        """The most workers, at one a core, that share the environments evenly."""
        return max(count for count in range(1, cores + 1) if self.num_envs % count == 0)

    def make_env(self) -> gymnasium.Env:
        """One scalar environment, with no checker and no render mode to slow it."""
        if self.env_id == PONG:
            return make_pong()
        return gymnasium.make(self.env_id, disable_env_checker=True)


def make_pong() -> gymnasium.Env:
    import ale_py  # Only this workload needs it.

    gymnasium.register_envs(ale_py)
    # AtariPreprocessing skips frames itself, so the emulator must not.
    env = gymnasium.make(PONG, frameskip=1, disable_env_checker=True)
    env = gymnasium.wrappers.AtariPreprocessing(env)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


WORKLOADS = {
    # environment, environments, rollout, epochs, minibatch, hidden
    "cartpole": Workload("CartPole-v1", 64, 128, 4, 512, (64, 64)),
    "lunar": Workload("LunarLander-v3", 64, 128, 4, 512, (128, 128)),
    "cheetah": Workload("HalfCheetah-v5", 16, 128, 10, 64, (64, 64)),
    "pong": Workload(PONG, 8, 128, 4, 256, (512,), model="cnn", activation="relu"),
}
# SAC with ReLU, on one environment: one gradient step a step, on a batch of 256.
SAC_WORKLOADS = {
    "sac-64": Workload("Pendulum-v1", 1, 64, 1, 256, (64, 64), activation="relu", algo="sac"),
    "sac-256": Workload("HalfCheetah-v5", 1, 64, 1, 256, (256, 256), activation="relu", algo="sac"),
}
WORKLOADS |= SAC_WORKLOADS
LEARNING_STARTS = 256
MLP_WORKLOADS = ("cartpole", "lunar", "cheetah")
