import math

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.data.sample_batch import SampleBatch
from paceline.errors import EnvError, OptionError
from paceline.logs.log import Log, log_spec
from paceline.offline.aside import part_to_learn_from
from paceline.offline.estimate.decisions import _doubly_robust
from paceline.offline.estimate.weighing import WeighedRows


def offers(rows=3000, chances=(0.7, 0.2, 0.1), seed=0):
    """Action `a` earns `a * x` and noise, with x uniform on -1..2. So it is worth a / 2."""
    rng = np.random.default_rng(seed)
    x, action = rng.permutation(np.linspace(-1, 2, rows)), rng.choice(3, rows, p=chances)
    reward = action * x + rng.normal(0, 0.3, rows)
    return {"x": x, "action": action, "reward": reward, "p": np.array(chances)[action]}


def read(table, **changes):
    roles = {"observation": ["x"], "action": "action", "probability": "p"}
    return paceline.read_log(table, **roles | {"action_space": spaces.Discrete(3)} | changes)


def assert_holds(guess, truth, widest):
    low, high = guess.interval
    assert guess.supported, guess.reason
    assert low < truth < high < low + widest
    assert low <= guess.value <= high


def assert_cannot_tell(guess, words):
    assert not guess.supported
    assert words in guess.reason
    assert np.isnan([guess.value, *guess.interval, guess.gain]).all()
    assert math.isfinite(guess.logged)
    assert str(guess).startswith("Cannot tell. ")


@pytest.mark.parametrize(
    ("player", "truth"),
    [
        (lambda obs: 2 * int(obs["x"] > 0), 4 / 3),
        (lambda obs: 1, 0.5),
        ("random", 0.5),
        (lambda obs: 2 * int(np.random.random() < 0.75), 0.75),
    ],
)
def test_each_kind_of_player_gets_a_true_interval(player, truth):
    table = offers(600)
    guess = paceline.estimate(player, read(table))
    assert_holds(guess, truth, widest=0.4)
    assert guess.logged == pytest.approx(table["reward"].mean())
    assert 0 < guess.gain_interval[0] < truth - 0.2 < guess.gain_interval[1]
    assert "better than the logger" in str(guess)
    assert "better than the logger" in guess._repr_html_()


def test_the_weights_correct_a_model_that_cannot_see_why_the_logger_chose():
    rng = np.random.default_rng(0)
    keen = rng.random(6000) < 0.5  # The logger knows this, and the log does not.
    chance = np.where(keen, 0.9, 0.1)
    action = (rng.random(6000) < chance).astype(int)
    table = {"x": rng.random(6000), "action": action, "reward": keen * 1.0}
    log = read(table | {"p": np.where(action, chance, 1 - chance)})
    assert table["reward"][action == 1].mean() > 0.85
    assert_holds(paceline.estimate(lambda obs: 1, log), 0.5, widest=0.15)


def test_intervals_hold_under_heavy_weights_and_rare_clicks_where_plain_ones_do_not():
    rng, holds, plain_holds = np.random.default_rng(0), [], []
    for _ in range(120):
        weights, clicks = rng.lognormal(-1.5, 3**0.5, 4000), (rng.random(4000) < 0.005) * 1.0
        mean, plain = np.full(4000, clicks.mean()), weights * clicks
        logger = paceline.Estimate(logged=clicks.mean(), rows=4000)
        low, high = _doubly_robust(WeighedRows(weights, mean, mean, clicks), logger).interval
        holds.append(low < 0.005 < high)
        plain_holds.append(abs(plain.mean() - 0.005) < 1.96 * plain.std() / 4000**0.5)
    assert np.mean(plain_holds) < 0.85 < 0.93 < np.mean(holds)


def test_a_player_that_draws_at_random_is_asked_until_it_is_known_as_well_as_random():
    log = read(offers(100))
    drawn = paceline.estimate(lambda obs: np.random.randint(3), log)
    assert drawn.effective_rows == pytest.approx(
        paceline.estimate("random", log).effective_rows, 0.1
    )


def test_the_same_seed_gives_the_same_estimate():
    log = read(offers(300))
    first, again, other = (paceline.estimate("random", log, seed=s).value for s in (1, 1, 2))
    assert first == again != other


def test_without_probabilities_only_the_logger_itself_can_be_judged():
    table = offers()
    table["action"] = (table["x"] > 0).astype(int)
    log = read(table, probability=None)
    assert_cannot_tell(paceline.estimate("random", log), "read_log(probability=...)")
    same = paceline.estimate(lambda obs: int(obs[0] > 0), log)
    assert same.value == pytest.approx(same.logged)


def test_rows_without_a_probability_are_left_out():
    table = offers()
    table["p"][:1000], table["reward"][:1000] = np.nan, 100
    guess = paceline.estimate("random", read(table))
    assert_holds(guess, 0.5, widest=0.2)
    assert (guess.rows, guess.logged) == (2000, pytest.approx(table["reward"][1000:].mean()))


def test_an_action_that_was_never_tried_cannot_be_judged_however_heavy_the_other_weights():
    log = read(offers(600, (0.99, 0.01, 0)))
    assert_cannot_tell(paceline.estimate("random", log), "of the player's choices")
    assert paceline.estimate(lambda obs: 0, log).supported


def test_an_action_that_was_never_tried_in_some_situations_cannot_be_judged_there():
    table = offers()
    table["action"][table["x"] > 1], table["p"][table["x"] > 1] = 0, 1
    assert_cannot_tell(paceline.estimate(lambda obs: 2, read(table)), "of the player's choices")
    assert paceline.estimate(lambda obs: 2 * int(obs[0] < 1), read(table)).supported


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (offers() | {"p": offers()["p"] / 2}, "times as often"),
        (offers() | {"reward": np.zeros(3000)}, "Every reward is 0"),
        (offers(20), "at least 30 rows"),
    ],
)
def test_logs_that_can_judge_nobody(table, words):
    assert_cannot_tell(paceline.estimate("random", read(table)), words)


def test_actions_are_given_in_the_words_of_the_log():
    table = offers()
    log = read(
        table | {"action": np.array(["none", "mail", "call"])[table["action"]]}, action_space=None
    )
    assert_holds(paceline.estimate(lambda obs: "call", log), 1, widest=0.2)
    assert_cannot_tell(paceline.estimate(lambda obs: "visit", log), "About 100%")


def test_masks_bind_random_and_reach_a_function():
    table = offers(chances=(0.5, 0.5, 0))
    masks = {f"may{i}": np.full(3000, i < 2) for i in range(3)}
    log = read(table | masks, mask=list(masks))
    assert_holds(paceline.estimate("random", log), 0.25, widest=0.1)
    assert_holds(paceline.estimate(lambda obs, mask: mask.sum() - 1, log), 0.5, widest=0.1)
    with pytest.raises(EnvError, match="mask forbids"):
        paceline.estimate(lambda obs: 2, log)


def test_candidates():
    rng, row = np.random.default_rng(0), spaces.Box(0, 1, (1,))
    spec = log_spec(spaces.Dict(candidates=spaces.Sequence(row, stack=True)), spaces.Discrete(3))
    steps, counts = np.zeros(2000, spec.step_type), rng.integers(2, 4, 2000)
    steps["masks"] = np.arange(3) < counts[:, None]
    steps["features"] = rng.random((2000, 3)) * steps["masks"]
    steps["actions"][:, 0] = chosen = rng.integers(counts)
    steps["rewards"] = rng.normal(steps["features"][np.arange(2000), chosen], 0.1)
    log = Log(spec, SampleBatch.of_episodes(steps, np.arange(2000)), 1 / counts)
    guess = paceline.estimate(lambda obs, mask: (obs["candidates"][:, 0] * mask).argmax(), log)
    assert_holds(guess, (2 / 3 + 3 / 4) / 2, widest=0.04)


@pytest.mark.parametrize(("player", "truth"), [(lambda obs: [20 * obs[0]], 0), ("random", -2 / 3)])
def test_amounts_are_weighed_by_their_density(player, truth):
    rng = np.random.default_rng(0)
    x, dose = rng.random(4000), rng.uniform(0, 20, 4000)
    reward = rng.normal(-4 * (dose / 20 - x) ** 2, 0.1)
    table = {"x": x, "action": dose, "reward": reward, "p": np.full(4000, 1 / 20)}
    log = read(table, action_space=spaces.Box(0, 20, (1,)))
    assert_holds(paceline.estimate(player, log), truth, widest=0.06)


@pytest.mark.parametrize("action", [3, 0.5, None, [0, 1], math.nan])
def test_an_action_outside_the_space_is_an_error(action):
    with pytest.raises(EnvError, match=r"Discrete\(3\)"):
        paceline.estimate(lambda obs: action, read(offers(100)))


def test_a_policy_from_improve_is_judged_only_on_rows_that_it_never_saw():
    log = read(offers(2000))
    run = paceline.improve(log, steps=300, quiet=True)
    x = np.linspace(-1, 2, 301)
    truth = np.mean(run.policy.act_batch(x[:, None]) * x)
    guess = paceline.estimate(run.path, log)
    assert_holds(guess, truth, widest=0.4)
    assert 400 < guess.rows < 600
    later = offers(2000, seed=1)
    assert paceline.estimate(run.policy, read(later | {"x": later["x"] + 1e-4})).rows == 2000
    assert paceline.estimate(run.policy, log, deterministic=False).value < guess.value + 0.05
    assert_cannot_tell(paceline.estimate(run.policy, part_to_learn_from(log)), "every row")
    with pytest.raises(OptionError, match="The policy takes"):
        paceline.estimate(run.policy, read(offers(100), observation=["p"], probability=None))
