"""`paceline eval`."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from paceline.cli.flags import add_command, add_option_flags
from paceline.cli.train import ENV_HELP
from paceline.errors import OptionError
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder
from paceline.runs.policies import load, read_player
from paceline.training.evaluation import evaluate
from paceline.training.options import Options


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "eval RUN", _evaluate, "Measure a policy's return.")
    parser.add_argument(
        "run",
        metavar="RUN",
        type=Path,
        help="a run or policy file; with --env, also random or file.py:name",
    )
    parser.add_argument("--env", help=f"by default the run's own; {ENV_HELP}")
    parser.add_argument("--episodes", help="how many (default: 100, or 3 for a video)")
    parser.add_argument("--video", nargs="?", const="policy.mp4", metavar="FILE", help="record MP4")
    parser.add_argument("--sample", action="store_true", help="sample actions, as in training")
    parser.add_argument(
        "--random-agents", nargs="+", default=(), metavar="AGENT", help="these play at random"
    )
    parser.add_argument(
        "--opponents",
        nargs="+",
        action="extend",
        metavar="[AGENT=]PLAYER",
        help="by default the run's own; without AGENT, the policy meets them from every seat",
    )
    names = ("seed", "env_kwargs", "max_episode_steps", "info_sums", "model")
    add_option_flags(parser, names, show_defaults=False)


def _evaluate(
    run: Path,
    random_agents: list[str],
    sample: bool = False,
    video: str | None = None,
    **given: Any,
) -> None:
    episodes = given.pop("episodes", 3 if video else 100)
    words = given.get("opponents", [])
    in_every_seat = bool(words) and not any("=" in word or "{" in word for word in words)
    values = given = given | {"opponents": {}} if in_every_seat else given
    config = RunFolder.around(run).config
    if run.exists() and config.exists():
        stored = ConfigFile.read(config)
        # Another environment would not know the run's arguments.
        needed = ["model"] if "env" in given else ["model", "env", "env_kwargs", "info_sums"]
        needed += ["opponents"] * ("env" not in given and not random_agents)
        merged = stored.overridden_by(given, needed)
        values = {name: merged[name] for name in needed if name in merged} | given
        if "env_kwargs" in needed and "env_kwargs" in given:
            layers = (
                Options.parse({"env_kwargs": own.get("env_kwargs")})
                for own in (stored.values, given)
            )
            values["env_kwargs"] = {k: v for layer in layers for k, v in layer.env_kwargs.items()}
    env = values.pop("env", None)
    options = Options.parse(values)
    policy = "random" if str(run) == "random" else read_player(str(run))
    if run.exists() or not (callable(policy) or policy == "random"):
        policy = load(run, model=values.get("model"))
    if env is None:
        raise OptionError(f"No config.toml beside {run} names an environment. Pass --env.")
    result = evaluate(
        policy,
        env,
        episodes,
        options.seed,
        deterministic=not sample,
        env_kwargs=options.env_kwargs,
        max_episode_steps=options.max_episode_steps,
        random_agents=random_agents,
        video=video,
        info_sums=options.info_sums,
        opponents=words if in_every_seat else options.opponents,
    )
    print(
        f"Mean return {result.mean_return:.2f} (std {result.std_return:.2f}) over "
        f"{len(result.returns)} episodes of mean length {fmean(result.lengths):.1f}"
    )
    if len(result.returns) > 1:
        print("95% confidence interval: {:.2f} to {:.2f}".format(*result.confidence_interval))
    for key, own in result.infos.items():
        print(f"  {key if key.isprintable() else repr(key)}: {np.nanmean(own):.4g}")
    if len(result.agent_returns) > 1:
        for agent, returns in result.agent_returns.items():
            print(f"  {agent}{' (random)' * (agent in random_agents)}: {fmean(returns):.2f}")
        zero_sum = not np.sum(list(result.agent_returns.values()), axis=0).any()
        if zero_sum or in_every_seat or options.opponents or random_agents:
            for seat, (wins, draws, losses) in result.outcomes.items():
                print(f"As {seat}: {wins} wins, {draws} draws, {losses} losses")
    if video:
        print(f"Wrote {video}")
