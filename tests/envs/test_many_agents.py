from collections import Counter

import numpy as np
import pytest
from crowds import Scripted, Secret
from gymnasium.spaces import Discrete
from mpe2 import simple_spread_v4
from pettingzoo.utils import parallel_to_aec
from toys import column, saved_arrays, spying, train

import paceline
from paceline.cli import main
from paceline.envs.policy_mapping import map_policies

TICTACTOE, SPREAD = "classic/tictactoe-v3", "mpe2:mpe/simple_spread-v4"


def lives_in(steps):
    """Each trajectory as (agent, its clock readings, whether it is bootstrapped)."""
    ends = np.flatnonzero(steps.ends)
    parts = np.split(steps.features.astype(int), ends[:-1] + 1)
    for part in parts:
        assert len(set(part[:, 0])) == 1
    return [
        (part[0, 0], list(part[:, 1]), bool(steps.next_values[end]))
        for part, end in zip(parts, ends, strict=True)
    ]


@pytest.mark.parametrize("truncates", [False, True])
def test_an_agent_that_ends_with_the_rollout_ends_once_and_leaves_no_padding(truncates):
    spy, lives = spying(), {"a_0": [(0, 4)], "a_1": [(0, 8)]}
    run = train(lambda: Scripted(lives, truncates), algo=spy, num_envs=1, rollout_len=4, steps=8)
    assert [lives_in(steps) for steps in spy.seen] == [
        [(0, [0, 1, 2, 3], truncates), (1, [0, 1, 2, 3], True)],
        [(1, [4, 5, 6, 7], truncates)],
    ]
    assert column(run, "Episodes") == [1, 1]
    assert column(run, "AverageEpRet") == column(run, "EpLen") == [4, 8]
    assert column(run, "TotalEnvInteracts") == [4, 8]
    assert run.history[1]["AverageVVals"] == pytest.approx(spy.seen[1].values.mean())
    clock = [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7]
    assert run.policy._file.policies["a"].weights.scaling.shift[1] == pytest.approx(np.mean(clock))


def test_each_life_of_an_agent_is_its_own_trajectory():
    lives = {"a_0": [(0, 7)], "a_1": [(3, 5)], "a_2": [(0, 2), (4, 7)], "a_3": [(2, 2)]}
    spy = spying()
    run = train(
        lambda: Scripted(lives), algo=spy, num_envs=1, rollout_len=7, steps=14, lam=1, gamma=1
    )
    assert lives_in(spy.seen[1]) == [
        (0, [0, 1, 2, 3, 4, 5, 6], False),
        (1, [3, 4], False),
        (2, [0, 1], False),
        (2, [4, 5, 6], False),
    ]
    assert spy.returns[1] == pytest.approx([7, 6, 5, 4, 3, 2, 1, 2, 1, 2, 1, 3, 2, 1], abs=1e-4)
    assert column(run, "AverageEpRet") == [3.5, 3.5]


@pytest.mark.parametrize("rollout_len", [1, 2, 5, 64])
def test_the_losers_last_move_gets_its_loss_wherever_the_rollout_ends(rollout_len):
    spy = spying()
    run = train(TICTACTOE, algo=spy, rollout_len=rollout_len, steps=600, epochs=1)
    rewards = np.concatenate([steps.rewards for steps in spy.seen])
    final = np.concatenate([steps.ends & (steps.next_values == 0) for steps in spy.seen])
    outcomes = Counter(rewards[final])
    assert outcomes[-1] == outcomes[1] > 40
    assert not rewards[~final].any()
    # No move is lost: only each game's newest may still be waiting for its outcome.
    assert 0 <= run.history[-1]["TotalEnvInteracts"] - len(rewards) <= 4


def test_a_turn_based_environment_bootstraps_from_the_agents_next_turn():
    spy, lives = spying(), {"a_0": [(0, 9)], "a_1": [(0, 9)]}
    frozen = {"lr": 0, "normalize_obs": False, "normalize_returns": False, "num_envs": 1}
    train(
        lambda: parallel_to_aec(Scripted(lives, True)), algo=spy, rollout_len=5, steps=90, **frozen
    )
    pairs = [
        (s.features[i].tolist(), s.values[i], s.next_values[i])
        for s in spy.seen
        for i in range(len(s.ends))
    ]
    value_of = {tuple(seen): value for seen, value, _ in pairs}
    for (agent, clock), _, next_value in pairs:
        assert next_value == value_of.get((agent, clock + 1), next_value) != 0
    assert all((steps.rewards == 1).all() for steps in spy.seen)


def test_self_play_learns_tic_tac_toe_with_no_illegal_move():
    run = paceline.train(TICTACTOE, steps=30_000, actors=0, quiet=True)
    assert "with ippo" in (run.path / "run.log").read_text()
    # An illegal move would end the game with -1 for one player and 0 for the other.
    assert set(column(run, "AverageEpRet")) == {0}
    for seat in ("player_1", "player_2"):
        result = paceline.evaluate(run.policy, TICTACTOE, 200, random_agents=[seat])
        assert result.mean_return > 0.3
        assert result.returns == [-score for score in result.agent_returns[seat]]


@pytest.mark.parametrize(
    ("shared", "engine"),
    [(False, "fused"), (True, "fused"), (True, "torch")],
    ids=["from state()", "from all observations", "on PyTorch"],
)
def test_the_central_critic_explains_what_no_agent_sees(shared, engine):
    def explained(algo):
        run = train(lambda: Secret(shared), algo=algo, engine=engine, steps=3000, rollout_len=32)
        assert run.policy.act([1, 0], agent="agent_1") in (0, 1)  # acting needs no state
        return np.mean(column(run, "ExplainedVar")[-3:])

    assert explained("mappo") > 0.95
    if engine == "fused":  # this only shows that the task needs a central critic
        assert explained("ippo") < 0.1


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
@pytest.mark.parametrize(
    ("name", "policies"),
    [("simple_tag", ["adversary", "agent"]), ("simple_speaker_listener", ["speaker", "listener"])],
)
def test_teams_with_different_spaces_train_side_by_side(name, policies, algo, capsys):
    import mpe2  # noqa: F401
    import pettingzoo

    env = max(key for key in pettingzoo.parallel_registry if name in key)
    run = train(f"mpe2:{env}", algo=algo, rollout_len=25, steps=200)
    last, agents = (
        run.history[-1],
        [a for spec in run.policy._file.specs.values() for a in spec.agents],
    )
    of_agent = [last[f"AverageEpRet/{run.policy._file.name_for(agent)}"] for agent in agents]
    assert [key.partition("/")[2] for key in last if "/" in key] == policies
    assert last["AverageEpRet"] == pytest.approx(np.mean(of_agent), rel=1e-5)
    assert last["TotalEnvInteracts"] == 200

    assert main(["eval", str(run.path), "--episodes", "2", "--random-agents", agents[-1]]) == 0
    assert f"{agents[-1]} (random)" in capsys.readouterr().out
    with pytest.raises(paceline.PacelineError, match="agent= must be one of"):
        run.policy.act(np.zeros(3))


def test_agents_are_grouped_by_role_and_spaces_or_as_asked():
    def groups(grouping):
        policies = map_policies(spaces, grouping)
        for agents, *shared_spaces in policies.values():
            assert all(spaces[agent] == tuple(shared_spaces) for agent in agents)
        return {name: policy.agents for name, policy in policies.items()}

    small, large = (Discrete(2), Discrete(2)), (Discrete(3), Discrete(2))
    spaces = {"red_0": small, "red_1": large, "red_2": small, "red_3": large, "blue_0": small}
    assert groups("role") == {
        "red": ("red_0", "red_2"),
        "red_1": ("red_1", "red_3"),
        "blue": ("blue_0",),
    }
    assert groups("agent") == {agent: (agent,) for agent in spaces}
    by_size = {agent: str(spaces[agent][0].n) for agent in spaces}
    assert groups(by_size) == groups(by_size.get)
    assert groups(by_size)["2"] == ("red_0", "red_2", "blue_0")
    for grouping, message in (
        (lambda agent: "all", "cannot share"),
        ({"red_0": "x"}, "lacks"),
        ({"rde_0": "x"}, "Did you mean 'red_0'"),
    ):
        with pytest.raises(paceline.PacelineError, match=message):
            map_policies(spaces, grouping)


@pytest.mark.parametrize(
    ("env", "actors", "options"),
    [
        (SPREAD, 2, {"algo": "mappo", "policies": "agent", "max_episode_steps": 10}),
        (TICTACTOE, 2, {"algo": "mappo", "max_lag": 1, "rollout_len": 15}),
        (TICTACTOE, 0, {"algo": "reinforce", "max_episode_steps": 6}),
        (simple_spread_v4.env, 0, {"algo": "mappo", "model": "lstm", "hidden": 8, "epochs": 2}),
    ],
    ids=["parallel", "turns", "whole episodes", "lstm"],
)
def test_actors_and_resuming_change_nothing_here_either(env, actors, options):
    stopped = train(env, actors=actors, callback=lambda row: row["Epoch"] < 2, **options)
    resumed = paceline.resume(stopped.path, env=env, actors=0, quiet=True)
    assert saved_arrays(resumed) == saved_arrays(train(env, **options))
    assert len(paceline.evaluate(resumed.policy, env, episodes=2).returns) == 2


def test_an_empty_mask_names_the_agent():
    class Cornered(Scripted):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, infos | {"b": {"action_mask": np.zeros(2)}}

    with pytest.raises(paceline.PacelineError, match=r"agent 'b', step 1 .*forbids every action"):
        train(lambda: Cornered({"a": [(0, 5)], "b": [(0, 5)]}))
