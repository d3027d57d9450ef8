"""What is said of an option that Paceline does not have."""

import argparse
import re

import pytest

from paceline import PacelineError
from paceline.cli import main
from paceline.cli.flags import Parser, add_option_flags
from paceline.training.options import Options

# Every key of RL Zoo 2.9's files for PPO, A2C, DQN, SAC and TD3, and Stable-Baselines3's usual
# arguments, unless Paceline has the same name. These have an option of the same meaning.
RENAMED = {
    "steps": "n_timesteps total_timesteps",
    "model": "policy",
    "lr": "learning_rate",
    "minibatch_size": "batch_size",
    "num_envs": "n_envs",
    "rollout_len": "n_steps",
    "epochs": "n_epochs",
    "lam": "gae_lambda",
    "clip": "clip_range",
    "hidden": "net_arch",
    "activation": "activation_fn",
    "normalize_obs": "normalize norm_obs",
    "normalize_returns": "norm_reward",
    "updates_per_step": "train_freq gradient_steps",
    "tau": "target_update_interval",
    "exploration_steps": "exploration_fraction",
    "epsilon": "exploration_final_eps",
    "eval_every": "eval_freq",
    "eval_episodes": "n_eval_episodes",
}
# These have none.
ABSENT = """
policy_kwargs use_sde sde_sample_freq use_sde_at_warmup noise_type noise_std env_wrapper
frame_stack use_rms_prop rms_prop_eps normalize_advantage normalize_kwargs replay_buffer_class
replay_buffer_kwargs optimize_memory_usage clip_range_vf exploration_initial_eps action_noise
policy_delay target_policy_noise target_noise_clip stats_window_size tensorboard_log verbose
rollout_buffer_class log_interval reset_num_timesteps clip_obs clip_reward n_eval_envs
"""


def refusal(name, **others):
    with pytest.raises(PacelineError, match="Unknown option") as caught:
        Options.parse({name: 1, **others})
    return str(caught.value)


def offered(message):
    return re.findall(r"Did you mean '([\w-]+)'", message)


def complaint(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    return capsys.readouterr().err


def test_another_librarys_name_leads_to_the_option_of_the_same_meaning():
    wanted = {name: [ours] for ours, names in RENAMED.items() for name in names.split()}
    assert {name: offered(refusal(name)) for name in wanted} == wanted


def test_a_name_with_no_counterpart_gets_advice_and_no_other_option():
    for name in ABSENT.split():
        assert not offered(refusal(name))
        assert not refusal(name).endswith(f"{name!r}.")


@pytest.mark.parametrize("name", ["max_episodes", "normalize_values", "clip_coef", "q_lr", ""])
def test_a_name_that_only_resembles_an_option_gets_no_hint(name):
    assert refusal(name) == f"Unknown option {name!r}."


@pytest.mark.parametrize(
    ("typo", "meant"), [("Gamma", "gamma"), ("rollout_lne", "rollout_len"), ("learning_rte", "lr")]
)
def test_a_typo_gets_its_hint(typo, meant):
    assert offered(refusal(typo)) == [meant]


def test_n_steps_is_the_length_of_a_return_where_steps_are_replayed(capsys):
    assert offered(refusal("n_steps", algo="dqn")) == ["n_step"]
    assert offered(complaint(capsys, "train CartPole-v1 --n-steps 3 --algo sac")) == ["--n-step"]


def test_a_hint_names_flags_and_only_those_of_its_command(capsys):
    assert offered(complaint(capsys, "train CartPole-v1 --n-timesteps=9")) == ["--steps"]
    assert "net_arch as --hidden" in complaint(capsys, "train CartPole-v1 --policy-kwargs x")
    assert not offered(complaint(capsys, "export run --n-timesteps 9"))


def test_hints_do_not_depend_on_how_help_is_drawn(capsys):
    class Coloured(argparse.HelpFormatter):
        """As Python 3.14 draws help on a terminal."""

        def format_help(self):
            return re.sub(r"--[\w-]+", "\x1b[1;36m\\g<0>\x1b[0m", super().format_help())

    parser = Parser(formatter_class=Coloured)
    add_option_flags(parser, ["num_envs"])
    with pytest.raises(SystemExit):
        parser.parse_args(["--num-env", "3"])
    assert offered(capsys.readouterr().err) == ["--num-envs"]
