"""What a report says that a policy does, for policies whose weights are set by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple
from report_pages import chart_titles
from toys import TOYS, Drift, Recall, Spot, Toy, command, train

import paceline
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ObservationLayout
from paceline.data.weights import Scaling
from paceline.runs.folder import RunFolder
from paceline.runs.policies import read_policy
from paceline.runs.report.behaviour import Reading, behaviours
from paceline.runs.report.features import plain_features
from paceline.runs.step_sample import StepSample, read_sample


class Shop(Toy):
    """Its flat features are day == 1, day == 2, noise[0], noise[1], price and stock."""

    observation_space = Dict(
        day=Discrete(2, start=1),
        noise=Box(-1, 1, (2,)),
        price=Box(0, 100, ()),
        stock=Box(0, 15, ()),
    )

    def __init__(self, actions, masked=False):
        super().__init__(length=1)
        self.action_space, self.masked = actions, masked

    def observe(self):
        draw = self.np_random
        self.stock, noise = draw.integers(16), draw.uniform(-1, 1, 2)
        day, price = draw.integers(1, 3), draw.uniform(0, 100)
        return {"day": day, "noise": noise, "price": price, "stock": self.stock}

    def info(self):
        return {"action_mask": [True, True, self.stock >= 8]} if self.masked else {}


def linear_run(actions, weights, biases, masked=False, **options):
    """A run whose policy's outputs are `weights @ raw features + biases`."""
    small = {"steps": 2048, "rollout_len": 512, "epochs": 1, "hidden": ()}
    folder = RunFolder(train(lambda: Shop(actions, masked), **small, **options).path)
    file = read_policy(folder.root)
    policy = file.policy_of(None)
    parameters, values = policy.weights.parameters.copy(), np.append(weights, biases)
    parameters[: len(values)] = values
    unscaled = Scaling(*np.full((6, 3), (0, 1, 1e6), np.float32).T.copy())
    known = replace(
        policy, weights=replace(policy.weights, parameters=parameters, scaling=unscaled)
    )
    replace(file, policies={"agent": known}).write(folder.policy)
    return folder


def behaviours_in(folder):
    steps, rule_steps = (
        read_sample(path).get("agent") for path in (folder.sample, folder.rule_sample)
    )
    return behaviours(read_policy(folder.root).policy_of(None), steps, rule_steps)


def names(behaviour):
    return [dependence.feature.name for dependence in behaviour.dependences]


def section(report):
    return report.html.partition("What the policy does")[2].partition("<h2>")[0]


def test_a_continuous_action_is_shown_in_raw_units_against_the_features_that_move_it():
    # The action is 20 + 10 * output, which is 13 + 0.1 * price, and 2 more on day 2.
    folder = linear_run(Box(10, 30, (1,)), [0, 0.2, 0, 0, 0.01, 0], [-0.7])
    (behaviour,) = behaviours_in(folder)
    assert (behaviour.reading, names(behaviour)) == (Reading.AMOUNT, ["price", "day"])
    price, day = behaviour.dependences
    # Two uniform prices lie a third of their range apart, and two days differ half of the time.
    assert (price.effect, day.effect) == pytest.approx((10 / 3, 1), rel=0.15)
    assert price.curves[0].y == pytest.approx(14 + 0.1 * price.curves[0].x, abs=0.5)
    assert day.curves[0].x.tolist() == [1, 2]
    assert day.curves[0].y == pytest.approx([18, 20], abs=0.5)


def test_an_order_quantity_is_an_amount_beside_the_rules():
    sizes = np.arange(16)  # the largest of k * z - k * k / 2 is at k = z, and z is 12 - stock
    folder = linear_run(
        Discrete(16),
        np.outer(sizes, [0, 0, 0, 0, 0, -1]),
        12 * sizes - sizes**2 / 2,
        baseline=lambda obs: max(9 - int(obs["stock"]), 0),
    )
    (behaviour,) = behaviours_in(folder)
    assert (behaviour.reading, names(behaviour)) == (Reading.AMOUNT, ["stock"])
    ((curve,), (rule_curve,)) = behaviour.dependences[0][2:]
    assert curve.y.tolist() == np.maximum(12 - sizes, 0).tolist()
    assert len(rule_curve.x) > 3
    assert rule_curve.y.tolist() == np.maximum(9 - rule_curve.x, 0).tolist()
    shown = section(paceline.report(folder.root))
    assert chart_titles(shown) == ["stock"]
    assert "stroke-dasharray" in shown


def test_choices_without_an_order_are_not_averaged():
    places = np.array([2, 5, 0, 4, 1, 3])  # choice k is taken where price / 20 is nearest its place
    weights = np.outer(places, [0, 0, 0, 0, 0.05, 0])
    (behaviour,) = behaviours_in(linear_run(Discrete(6), weights, -(places**2) / 2))
    assert (behaviour.reading, names(behaviour)) == (Reading.SHARE, ["price"])
    curves = behaviour.dependences[0].curves
    assert len(curves) == 4
    for curve in curves:
        assert curve.y.max() == 1
        assert abs(curve.x[curve.y.argmax()] - 20 * places[curve.choice]) < 10


def test_of_many_choices_a_chart_shows_those_that_follow_its_feature():
    weights = np.zeros((5, 6))  # choice 2 competes by noise[0], 3 by noise[1] and 4 by price
    weights[1, 1], weights[2, 2], weights[3, 3], weights[4, 4] = 0.6, 1, 1, 0.02
    (behaviour,) = behaviours_in(linear_run(Discrete(5), weights, [0.3, 0, 0, 0, -1]))
    followers = {
        each.feature.name: [c.choice for c in each.curves] for each in behaviour.dependences
    }
    assert (followers["noise[0]"], followers["noise[1]"]) == ([2], [3])


def test_a_choices_share_counts_only_the_steps_that_allow_it():
    weights = np.outer([0, 0, 1], [0, 0, 0, 0, 1, 0])  # sell above 60, if the mask allows
    folder = linear_run(Discrete(3, start=-1), weights, [0, -1, -60], masked=True)
    (behaviour,) = behaviours_in(folder)
    assert names(behaviour) == ["price"]  # stock acts through the mask, not through the policy
    (sell,) = behaviour.dependences[0].curves  # the usual choice, -1, needs no line
    assert sell.choice == 1
    assert set(sell.y[sell.x < 53]) == {0}
    assert set(sell.y[sell.x > 67]) == {1}


def test_each_part_of_an_action_has_its_own_features():
    weights = np.zeros((6, 6))
    weights[1, 3] = weights[3, 5] = 1
    folder = linear_run(MultiDiscrete([2, 2, 2]), weights, [0, 0, 0, -7.5, 1, 0])
    parts = behaviours_in(folder)
    assert [names(part) for part in parts] == [["noise[1]"], ["stock"], []]
    assert parts[1].dependences[0].curves[0].y.tolist() == [0] * 8 + [1] * 8
    assert "action[2] is 0" in section(paceline.report(folder.root))


def test_features_are_named_as_the_observation_is_indexed():
    grid, line = Box(0, 1, (2, 2)), Box(0, 1, (1,))
    for space, expected in [
        (line, ["obs"]),
        (grid, ["obs[0, 0]", "obs[0, 1]", "obs[1, 0]", "obs[1, 1]"]),
        (Tuple([line, Dict(a=MultiDiscrete([3, 2]))]), ["obs[0]", "obs[1].a[0]", "obs[1].a[1]"]),
        (Dict(action_mask=line, cart=Dict(speed=line)), ["cart.speed"]),
    ]:
        assert [feature.name for feature in plain_features(ObservationLayout(space))] == expected


class Auction(Toy):
    observation_space = Dict(mood=Box(0, 1, (1,)), candidates=Sequence(Box(0, 1, (3,)), stack=True))
    action_space = Discrete(6)

    def observe(self):
        rows = self.np_random.random((self.np_random.integers(1, 7), 3))
        return {"mood": self.np_random.random(1), "candidates": rows}


def test_candidates_are_shown_by_how_a_rows_feature_bears_on_its_being_chosen():
    def highest(obs):
        return obs["candidates"][:, 1].argmax()

    def lowest(obs):
        return obs["candidates"][:, 1].argmin()

    run = paceline.imitate(highest, Auction, steps=6000, baseline=lowest, quiet=True)
    (behaviour,) = behaviours_in(RunFolder(run.path))
    assert (behaviour.reading, names(behaviour)[0]) == (Reading.PREFERENCE, "candidates[row][1]")
    (curve,), (rule_curve,) = behaviour.dependences[0][2:]
    # A row of the highest value always wins. Weighted by rows, its chance is 1 in 4 on average.
    assert curve.y[0] < 0.3 < 2.5 < curve.y[-1] < 5
    assert rule_curve.y[-1] < 0.5 < 2 < rule_curve.y[0]
    assert "candidates[row][1]" in chart_titles(paceline.report(run).html)


def test_the_sample_is_small_and_spans_the_end_of_a_run():
    layout = read_policy(train(Toy, steps=1).path).specs["agent"].step_type
    sample, steps = StepSample(), np.zeros(500_000, layout)
    steps["features"][:, 0] = np.arange(len(steps))
    for part in np.split(steps, 1000):
        sample.add({"agent": SampleBatch.of_episodes(part, np.array([0]))})
    sample.write(Path("sample"))
    kept = read_sample(Path("sample"))["agent"].features[:, 0]
    assert 2000 <= len(set(kept)) < 2100
    assert 380_000 < kept.min() < 430_000


@pytest.mark.parametrize(
    ("env", "options", "line"),
    [
        (Spot, {"model": "mlp"}, "the policy sees images"),
        (Recall, {"model": "lstm"}, "through the policy&#x27;s memory"),
        (Drift, {}, "the mean of push"),
    ],
)
def test_other_policies_get_charts_or_a_reason(env, options, line, monkeypatch):
    monkeypatch.setattr("paceline.runs.report.page.chart", lambda *arguments: "")  # slow to draw
    assert line in section(paceline.report(train(env, **options)))


def test_a_missing_damaged_or_foreign_sample_costs_only_its_charts(monkeypatch):
    monkeypatch.setattr("paceline.runs.report.page.chart", lambda *arguments: "")
    sample, foreign = (RunFolder(train(env).path).sample for env in (Toy, Drift))
    sample.write_bytes(foreign.read_bytes())
    assert "does not fit the policy" in section(paceline.report(sample.parent))
    sample.write_bytes(b"damaged")
    assert "steps.safetensors is not a whole" in section(paceline.report(sample.parent))
    sample.unlink()
    assert "has no sample" in section(paceline.report(sample.parent))


def test_a_report_runs_no_code_that_a_folder_names(monkeypatch):
    monkeypatch.setattr("paceline.runs.report.page.chart", lambda *arguments: "")
    models = TOYS.with_name("own_models.py").read_text()
    Path("mine.py").write_text(f"{TOYS.read_text()}\n{models}\nrule = lambda obs: 0\n")
    run = train("mine.py:Toy", model="mine.py:Own", baseline="mine.py:rule")
    assert "Not shown" not in section(paceline.report(run))

    Path("mine.py").write_text("open('imported', 'w').close()")
    page = command("report", run.path)
    assert (page.returncode, Path("imported").exists()) == (0, False)
    assert "Name the model again" in Path("report.html").read_text(encoding="utf-8")
