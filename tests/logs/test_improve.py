"""`improve` beats a logger whose actions vary, copies one whose actions do not, and stays within
what the log supports. SAC and DQN do the same with logged steps."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from toys import column

import paceline
from paceline import PacelineError
from paceline.acting.policy import file_of
from paceline.data.seen_episodes import SeenEpisodes, is_aside
from paceline.data.storage import read_tree
from paceline.offline.aside import unseen_part
from paceline.training.initial import model_options

QUIET = {"quiet": True, "threads": 1}
SMALL = {"hidden": (24, 24), "minibatch_size": 64, **QUIET}
LEVELS = np.linspace(-1, 1, 21)
LENGTH, NOISE = 10, 6


class Valve(gymnasium.Env):
    """A valve pays one step later, and most at 55 + 10 x. The logger opens it to 50 + 10 x."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.obs = 0, np.array([self.np_random.uniform(-1, 1), 0], np.float32)
        return self.obs, {}

    def step(self, action):
        level, miss = self.obs
        self.obs = np.float32([self.np_random.uniform(-1, 1), action[0] - 55 - 10 * level])
        self.steps += 1
        return self.obs, -abs(float(miss)), False, self.steps == LENGTH, {}


def valve_table(noise, episodes=300, seed=0):
    env, random, rows = Valve(), np.random.default_rng(seed), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed * episodes + episode)
        for _ in range(LENGTH):
            valve = 50 + 10 * obs[0] + random.normal(0, noise)
            next_obs, reward, *_ = env.step([valve])
            rows.append([episode, *obs, valve, reward])
            obs = next_obs
    names = ("episode", "level", "miss", "valve", "reward")
    return dict(zip(names, np.transpose(rows), strict=True))


def valve_log(table, **more):
    columns = {"observation": ["level", "miss"], "action": "valve", "episode": "episode"}
    return paceline.read_log(table, **columns, **more)


def openings(policy):
    """How much further than the logger the policy opens the valve, at each of LEVELS."""
    return np.array([policy.act([level, -5])[0] - 50 - 10 * level for level in LEVELS])


def choice_log(actions, rewards, space, masks=(), **columns):
    """A log of choices. `columns` are the observation's, and may have `episode` and `ends`."""
    taken = {f"action_{n}": branch for n, branch in enumerate(np.atleast_2d(actions))}
    legal = {f"mask_{n}": mask for n, mask in enumerate(masks)}
    return paceline.read_log(
        {**columns, **taken, **legal, "reward": rewards},
        observation=[name for name in columns if name not in ("episode", "ends")],
        action=list(taken),
        mask=list(legal) or None,
        episode="episode" if "episode" in columns else None,
        terminated="ends" if "ends" in columns else None,
        action_space=space,
    )


@pytest.fixture(scope="module")
def better(tmp_path_factory):
    out = tmp_path_factory.mktemp("improve") / "better"
    return paceline.improve(valve_log(valve_table(NOISE)), steps=3000, gamma=0.8, out=out, **SMALL)


def test_noisy_amounts_show_a_better_action(better):
    assert np.abs(openings(better.policy) - 5).mean() < 2  # for the logger it is 5
    assert better.history[-1]["Copying"] == 0
    assert np.isnan(column(better, "AverageEpRet")).all()  # the log's returns are not the policy's
    report = paceline.report(better.path)
    assert "<svg" in report.html
    assert "paceline estimate" in str(report)
    with pytest.raises(PacelineError, match=r"run of improve.*init_from"):
        paceline.resume(better.path, env=Valve)


def test_amounts_without_noise_are_copied_and_the_run_says_so(capsys):
    log = valve_log(valve_table(0), action_space=Valve.action_space)
    run = paceline.improve(log, steps=2000, **SMALL)
    assert openings(run.policy) == pytest.approx(0, abs=0.4)
    assert "copy of the logger" in capsys.readouterr().err


def test_a_policy_remembers_which_episodes_it_saw(better):
    table = valve_table(NOISE)
    log, grown = valve_log(table), valve_log(valve_table(NOISE, 400))
    later = paceline.train(Valve, init_from=better.path, steps=8, learning_starts=99, **QUIET)
    for policy in (better.policy, paceline.load(better.path), later.policy):
        file, aside = file_of(policy), log.keys[is_aside(log.keys)]
        assert 50 < len(aside) < 100
        assert unseen_part(file, log).keys.tolist() == aside.tolist()
        assert set(unseen_part(file, grown).keys) == {*aside, *grown.keys[300:]}
        assert unseen_part(file, log.part(~is_aside(log.keys))) is None


def test_a_sample_of_the_keys_recognises_a_large_log_and_its_parts():
    keys, others = np.random.default_rng(0).integers(2**64, size=(2, 200_000), dtype=np.uint64)
    seen = SeenEpisodes.rebuild(SeenEpisodes.of(keys[~is_aside(keys)]).describe())
    assert len(seen.keys) < 20_000
    for part in (keys, keys[:100], keys[keys > seen.keys[-1]]):
        assert (seen.unseen(part) == is_aside(part)).all()
    assert seen.unseen(others).all()


def test_init_from_goes_on_under_the_same_algo_and_within_the_logs_range(better, capsys):
    options = {"steps": 600, "learning_starts": 300, "minibatch_size": 32, "actors": 0, **QUIET}
    stopped = paceline.train(Valve, init_from=better.path, callback=lambda row: False, **options)
    assert "stay within the range of the log" in capsys.readouterr().err
    run = paceline.resume(stopped.path, env=Valve, quiet=True)
    assert run.history[-1]["GradSteps"] > 2000
    assert openings(run.policy) == pytest.approx(openings(better.policy), abs=1)
    spaces = (Valve.observation_space, Valve.action_space)
    serving = paceline.Server(*spaces, init_from=better.path, address="127.0.0.1:0", **QUIET)
    with serving as server, paceline.Agent(server.address) as agent:
        assert agent.episode().act([0, -5])[0] == pytest.approx(55, abs=12)


def test_a_bandit_goes_on_with_separate_choices_if_it_had_them():
    table = {"x": [0.5, 1.5], "a": [0, 1], "b": [1, 0], "reward": [0, 1]}
    log = paceline.read_log(
        table, observation="x", action=["a", "b"], action_space=MultiDiscrete([2, 2])
    )
    policy = paceline.improve(log, steps=1, joint_choices=False, **SMALL).policy
    assert model_options(file_of(policy))["joint_choices"] is False


def test_sac_learns_from_replay_from_before_it_acts_and_stays_near_it():
    log = valve_log(valve_table(0), action_space=Valve.action_space)
    run = paceline.train(Valve, algo="sac", replay_from=log, steps=400, actors=0, **SMALL)
    assert np.nanmin(column(run, "AverageEpRet")) > -60  # the logger earns -45, and chance -230
    assert openings(run.policy) == pytest.approx(0, abs=1)


def test_a_sac_server_stays_near_the_steps_that_are_recorded():
    table, spaces = valve_table(0), (Valve.observation_space, Valve.action_space)
    rows = np.transpose([table[name] for name in ("level", "miss", "valve", "reward")])
    options = {"algo": "sac", "steps": len(rows), "address": "127.0.0.1:0", **SMALL}
    with paceline.Server(*spaces, **options) as server, paceline.Agent(server.address) as agent:
        for steps in np.split(rows, len(rows) // LENGTH):
            episode = agent.episode()
            for *obs, valve, reward in steps:
                episode.record(obs, [valve])
                episode.reward(reward)
            episode.truncate(obs)
        assert openings(server.wait(300).policy) == pytest.approx(0, abs=1.5)


def test_a_later_reward_changes_a_choice_but_not_by_way_of_a_masked_action():
    """Choosing 1 leads to a stage that pays 1. Choosing 2 leads to one where choice 0 would pay 5,
    but there it is masked. The logger mostly chooses 0, which ends with nothing."""
    random, rows = np.random.default_rng(0), []
    for episode in range(1500):
        first, second = random.choice(3, p=[0.6, 0.2, 0.2]), random.integers(1, 3)
        rows.append([episode, 0, first, 0, first == 0, True])
        if first:
            rows.append([episode, first, second, 1 if first == 1 else -1, True, False])
        if episode % 10 == 0:
            rows.append([-1 - episode, 2, 0, 5, True, True])
    episode, stage, action, reward, ends, allowed = np.transpose(rows)
    masks = [allowed, np.ones_like(allowed), np.ones_like(allowed)]
    log = choice_log(action, reward, Discrete(3), masks, stage=stage, episode=episode, ends=ends)
    policy = paceline.improve(log, steps=2500, **SMALL).policy
    assert policy.act([0], mask=[1, 1, 1]) == 1


@pytest.mark.parametrize("exploring", [0.3, 0.0])
def test_single_decisions_take_the_best_action_that_was_tried(exploring, capsys):
    """Action 2 pays more the lower x is, but it was never tried below 0."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 6000)
    tried = np.where(x > 0, random.integers(3, size=len(x)), random.integers(2, size=len(x)))
    actions = np.where(random.random(len(x)) < exploring, tried, x > 0.5)
    rewards = np.choose(actions, [0, 1, 3 - x]) + random.normal(0, 0.5, len(x))
    run = paceline.improve(choice_log(actions, rewards, Discrete(3), x=x), steps=2500, **SMALL)
    chosen = [run.policy.act([level]) for level in (-0.8, -0.4, 0.3, 0.8)]
    assert chosen == ([1, 1, 2, 2] if exploring else [0, 0, 0, 1])
    assert ("copy of the logger" in capsys.readouterr().err) == (not exploring)
    assert 'algo = "bandit"' in (run.path / "config.toml").read_text()


@pytest.mark.parametrize("amounts", [True, False])
def test_the_fused_gradient_near_a_log_is_pytorchs(amounts):
    """After one step, Adam's first moment is a tenth of the gradient."""
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=200), "episode": np.arange(200) // 5}
    actions = random.integers([3, 2], size=(200, 2)).T
    masks = [(actions[0] == n) | (random.random(200) < 0.5) for n in range(3)] + [[True] * 200] * 2
    log = choice_log(actions, random.normal(size=200), MultiDiscrete([3, 2]), masks, **columns)
    if amounts:
        log = valve_log(valve_table(NOISE, 20))
    moments = []
    for engine in ("fused", "torch"):
        run = paceline.improve(log, steps=1, engine=engine, **SMALL)
        state = read_tree(max((run.path / "checkpoints").iterdir()), "checkpoint")
        moments.append(state["learners"]["agent"]["engine"]["first_moments"])
    fused, torch = moments
    assert np.count_nonzero(fused) > len(fused) / 4
    np.testing.assert_allclose(fused, torch, rtol=2e-3, atol=1e-5 * np.abs(torch).max())


def test_what_cannot_be_improved_is_refused_with_the_reason():
    table = valve_table(NOISE, 2)
    with pytest.raises(PacelineError, match="no use for algo, num_envs"):
        paceline.improve(valve_log(table), algo="ppo", num_envs=2)
    with pytest.raises(PacelineError, match="finite bounds"):
        paceline.improve(valve_log(table, action_space=Box(-np.inf, np.inf, (1,))))
    del table["reward"]
    with pytest.raises(PacelineError, match="reward"):
        paceline.improve(valve_log(table))
