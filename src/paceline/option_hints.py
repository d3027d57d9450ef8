"""What to tell someone who gave an option that Paceline does not have."""

import difflib
import re
from collections.abc import Callable, Collection

# Names from Stable-Baselines3, RL Zoo and RelayRL, and Paceline's option of the same meaning.
_EQUIVALENTS = {
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "n_envs": "num_envs",
    "n_steps": "rollout_len",
    "n_epochs": "epochs",
    "num_epochs": "epochs",
    "batch_size": "minibatch_size",
    "learning_rate": "lr",
    "gae_lambda": "lam",
    "lambda": "lam",
    "clip_range": "clip",
    "policy": "model",
    "net_arch": "hidden",
    "activation_fn": "activation",
    "normalize": "normalize_obs",
    "norm_obs": "normalize_obs",
    "norm_reward": "normalize_returns",
    "gradient_steps": "updates_per_step",
    "train_freq": "updates_per_step",
    "target_update_interval": "tau",
    "exploration_final_eps": "epsilon",
    "exploration_fraction": "exploration_steps",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
    "log_folder": "out",
    "trained_agent": "init_from",
    "num_threads": "threads",
    "conf_file": "config",
    "pi_lr": "lr",
    "traj_per_epoch": "episodes_per_update",
    "train_vf_iters": "vf_iters",
}

# Advice for names whose value cannot simply be copied, or that have no equivalent. A name in braces
# is one of Paceline's options, and is shown as a keyword or as a flag, whichever the user typed.
_NOTES_BY_NAMES = {
    "policy": "MlpPolicy is mlp, CnnPolicy is cnn and MlpLstmPolicy is lstm. Any of them reads a "
    "Dict, as MultiInputPolicy does.",
    "policy_kwargs": "Give net_arch as {hidden}, and activation_fn as {activation}.",
    "normalize normalize_kwargs": "Observations and returns are both normalised by default, under "
    "{normalize_obs} and {normalize_returns}.",
    "gradient_steps train_freq": "It is gradient_steps / (train_freq * n_envs).",
    "target_update_interval": "Target networks move at every gradient step, by that share. An "
    "interval of N gradient steps is roughly a share of 1 / N.",
    "exploration_fraction": "It is a number of steps: that fraction times {steps}.",
    "exploration_initial_eps": "Exploration starts at 1, and falls to {epsilon}.",
    "save_freq": "It counts seconds, not steps.",
    "use_sde sde_sample_freq use_sde_at_warmup action_noise noise_type noise_std": "Box actions "
    "explore with the policy's own Gaussian noise, which {noise_exponent} makes persist in time.",
    "env_wrapper vec_env_wrapper frame_stack monitor_kwargs": "Apply wrappers in a function that "
    "makes the environment, and train on that function.",
    "vec_env": "{actors} is the number of processes that step the environments.",
    "tensorboard_log tb_log_name": "Every run folder has TensorBoard's events. {out} names it.",
    "verbose progress progress_bar log_interval": "Progress is shown unless you give {quiet}.",
    "features_extractor_class features_extractor_kwargs share_features_extractor": "Pass a "
    "network of your own as {model}.",
    "hyperparams": "Give each option by its own name.",
    "env": "Name the environment as the first argument.",
    "normalize_advantage clip_range_vf clip_obs clip_reward ortho_init optimizer_class "
    "optimizer_kwargs use_rms_prop rms_prop_eps optimize_memory_usage replay_buffer_class "
    "replay_buffer_kwargs rollout_buffer_class rollout_buffer_kwargs save_replay_buffer "
    "policy_delay target_policy_noise target_noise_clip n_critics stats_window_size n_eval_envs "
    "reset_num_timesteps": "Paceline has no such option. Leave it out.",
}
_NOTES = {name: note for names, note in _NOTES_BY_NAMES.items() for name in names.split()}


def hint_for(
    name: str, options: Collection[str], algo: object = None, spell: Callable[[str], str] = str
) -> str:
    """A hint to append to the "Unknown option" error, or "" if there is no good guess.

    Only names in `options` are suggested. `spell` gives an option's name as the user would type it.
    """
    name = name.lower()
    # Only a slip of a letter or two counts as a typo. Names that are merely alike often mean
    # different things, as n_timesteps and n_steps do.
    cutoff = max(0.8, 1 - 1.25 / max(1, len(name)))
    nearest = difflib.get_close_matches(name, {*options, *_EQUIVALENTS, *_NOTES}, 1, cutoff)
    if not nearest:
        return ""
    meant = nearest[0]
    if meant in options:
        return f" Did you mean {spell(meant)!r}?"
    if meant == "n_steps" and str(algo).lower() in ("sac", "dqn"):
        # For sac and dqn, Stable-Baselines3 means the number of rewards in a target.
        return hint_for("n_step", options, algo, spell)

    hint = f" Did you mean '{{{_EQUIVALENTS[meant]}}}'?" if meant in _EQUIVALENTS else ""
    if meant in _NOTES:
        hint += f" {_NOTES[meant]}"
    named = re.findall(r"{(\w+)}", hint)
    if any(option not in options for option in named):
        return ""
    return hint.format_map({option: spell(option) for option in named})
