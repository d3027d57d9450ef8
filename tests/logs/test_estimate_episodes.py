import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.errors import OptionError
from paceline.logs.log import Log, log_spec
from paceline.offline.estimate import transitions

LEFT, RIGHT, JUMP = range(3)
PLACES, GAMMA = 5, 0.9


def walk(episodes=150, length=10, to_right=lambda place: 0.4, goal_ends=False):
    """A corridor that begins at the left. A step earns the number of the place that it leaves."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        place = 0
        for _ in range(length):
            action, ends = int(rng.random() < to_right(place)), goal_ends and place == PLACES - 1
            rows.append((episode, place, action, place + rng.normal(0, 0.1), ends))
            if ends:
                break
            place = min(max(place + 2 * action - 1, 0), PLACES - 1)
    names = ("episode", "place", "action", "reward", "terminated")
    return paceline.read_log(
        dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)),
        observation=["place"],
        action="action",
        episode="episode",
        terminated="terminated",
        action_space=spaces.Discrete(3),
    )


def exact(to_right, gamma=GAMMA, goal_ends=False):
    moves, places = np.zeros((PLACES, PLACES)), np.arange(PLACES)
    moves[places, np.minimum(places + 1, PLACES - 1)] += to_right
    moves[places, np.maximum(places - 1, 0)] += 1 - to_right
    moves[-1] *= not goal_ends
    return np.linalg.solve(np.eye(PLACES) - gamma * moves, places)[0]


def tank(noise):
    """A level that decays, and is fed by the action. Being near 1 is best."""
    rng = np.random.default_rng(0)
    level, action = np.zeros((2, 30, 80))
    level[0] = rng.uniform(-1, 2, 80)
    for time in range(30):
        action[time] = rng.normal(0.25 - 0.1 * level[time], noise)
        level[time + 1 : time + 2] = 0.5 * level[time] + action[time]
    episode = np.broadcast_to(np.arange(80), level.shape)
    table = {"level": level, "feed": action, "reward": -np.abs(level - 1), "episode": episode}
    columns = {name: column.ravel() for name, column in table.items()}
    return paceline.read_log(columns, observation=["level"], action="feed", episode="episode")


def assert_holds(guess, truth, widest):
    assert guess.supported, guess.reason
    assert guess.interval[0] < truth < guess.interval[1] < guess.interval[0] + widest


def assert_cannot_tell(guess, words):
    assert not guess.supported
    assert words in guess.reason
    assert np.isnan(guess.value)
    assert np.isfinite(guess.logged)


@pytest.mark.parametrize(
    ("player", "to_right"),
    [(lambda obs: RIGHT, 1), (lambda obs: LEFT, 0), (lambda obs: np.random.randint(2), 0.5)],
)
def test_player_and_logger_are_valued_beyond_the_cut(player, to_right):
    guess = paceline.estimate(player, walk(), gamma=GAMMA)
    assert_holds(guess, exact(to_right), widest=10)
    assert guess.value == pytest.approx(exact(to_right), abs=1)
    assert guess.logged == pytest.approx(exact(0.4), abs=1)  # Ten steps earn only half of that.
    assert guess.gain_interval[0] < exact(to_right) - exact(0.4) < guess.gain_interval[1]


@pytest.mark.parametrize("gamma", [GAMMA, 1])
def test_nothing_follows_a_termination(gamma):
    log = walk(60, 100, lambda place: 0.6, goal_ends=True)
    guess = paceline.estimate(lambda obs: RIGHT, log, gamma)
    assert guess.value == pytest.approx(exact(1, gamma, goal_ends=True), rel=0.02)
    assert "worse than the logger" in str(guess)


def test_endless_returns_are_refused():
    with pytest.raises(OptionError, match="gamma below 1"):
        paceline.estimate("random", walk(), gamma=1)
    with pytest.raises(OptionError, match="gamma"):
        paceline.estimate("random", walk(), gamma=1.5)


def test_an_untried_action_counts_only_where_the_player_would_come():
    log = walk()
    jumps_at_the_end = paceline.estimate(lambda obs: JUMP if obs[0] == 4 else RIGHT, log, GAMMA)
    assert_cannot_tell(jumps_at_the_end, "never or hardly ever tried")
    never_gets_there = paceline.estimate(lambda obs: JUMP if obs[0] == 4 else LEFT, log, GAMMA)
    assert never_gets_there.value == pytest.approx(0, abs=0.3)


def test_an_action_that_was_tried_only_elsewhere_is_not_covered():
    log = walk(to_right=lambda place: 0.6 * (place < 3))
    assert not paceline.estimate(lambda obs: RIGHT, log, GAMMA).supported


def test_amounts_near_the_loggers_are_judged_and_those_beyond_its_range_are_not():
    log = tank(noise=0.25)
    level, truth = np.linspace(-1, 2, 301), 0
    for time in range(100):
        truth -= GAMMA**time * np.abs(level - 1).mean()
        level = 0.5 * level + 0.5 - 0.1 * level
    guess = paceline.estimate(lambda obs: [0.5 - 0.1 * obs["level"]], log, GAMMA)
    assert_holds(guess, truth, widest=2.5)
    assert "better than the logger" in str(guess)
    assert_cannot_tell(paceline.estimate(lambda obs: [3.0], log, GAMMA), "about 100%")


def test_a_log_without_noise_tells_only_of_its_logger():
    log = tank(noise=0)
    same = paceline.estimate(lambda obs: [0.25 - 0.1 * obs[0]], log, GAMMA)
    assert same.value == pytest.approx(same.logged, rel=0.01)
    assert "not clearly better or worse" in str(same)
    assert not paceline.estimate(lambda obs: [0.35 - 0.1 * obs[0]], log, GAMMA).supported


def test_recorded_pieces_use_their_final_observations_and_masks_but_are_no_beginnings():
    """A beginning earns 0 and leads to a state that earns 1 for ever, where only 1 is legal."""
    spec = log_spec(spaces.Discrete(2), spaces.Discrete(2))
    batch = SampleBatch.of_episodes(np.zeros(400, spec.step_type), np.arange(400))
    later = np.arange(400) % 2
    batch.heads["endings"], batch.heads["first_steps"] = Ending.TRUNCATED, later
    batch.steps["features"] = batch.steps["masks"] = np.eye(2)[later]
    batch.steps["actions"][:, 0] = batch.steps["rewards"] = later
    batch.finals["features"] = batch.finals["masks"] = [0, 1]
    guess = paceline.estimate(lambda obs, mask: mask.argmax(), Log(spec, batch), GAMMA)
    assert [guess.value, guess.logged] == pytest.approx([9, 9], rel=0.01)


@pytest.mark.parametrize(("episodes", "length"), [(400, 10), (20, 200)])
def test_a_large_log_is_sampled(monkeypatch, episodes, length):
    monkeypatch.setattr(transitions, "_MOST_ROWS", 1000)
    guess = paceline.estimate(lambda obs: RIGHT, walk(episodes, length, lambda place: 0.6), GAMMA)
    assert guess.rows == 1000
    assert guess.value == pytest.approx(exact(1), abs=1)


def test_a_player_with_a_memory_and_a_log_of_few_episodes_cannot_be_judged():
    class Integrator:
        def reset(self):
            self.total = 0

        def __call__(self, obs):
            self.total += obs[0]
            return int(self.total < 5)

    assert_cannot_tell(paceline.estimate(Integrator(), walk(), GAMMA), "remembers")
    assert_cannot_tell(paceline.estimate("random", walk(3, 100), GAMMA), "at least 5 episodes")
