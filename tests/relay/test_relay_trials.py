"""Trials, guardrails and drift: the real `Releases`, on simulated traffic whose truth is known."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from paceline.relay.server.releases.evidence import Tally
from paceline.relay.server.releases.outcomes import Outcomes

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.common.simulated_server import SimulatedServer, World, coin

GUARDED = {"guardrails": {"error": 0.02}}
BETTER = coin(0.2, 0.6)


def start(world, seed=0, *, rule=True, by_id=True, **options):
    options |= {"default_reward": 0.0} if by_id else {}
    server = SimulatedServer(Path(f"releases-{seed}"), world, seed, **options)
    if rule:
        server.releases.adopt_rule()
    server.update(100)
    return server


def is_promoted(server):
    return server.released > 0


def told(server, words):
    return [line for line in server.log if words in line]


def two_sides(values, first_played, share):
    """The tally of side 0 against side 1, where only the side that played counts."""
    played = np.array([first_played, ~first_played])
    shares = np.array([[share], [1 - share]]).repeat(len(values), axis=1)
    outcomes = Outcomes(values[None], values[:0], played, shares, played * 0, played * 1.0)
    is_first = np.array([[True], [False]]).repeat(len(values), axis=1)
    return Tally.of(outcomes, values[None], is_first, ~is_first)


def test_the_evidence_is_just_below_the_wealth_of_the_bets_themselves():
    random = np.random.default_rng(0)
    played = random.random(2000) < 0.25
    values = random.normal(size=2000) + 0.3 * played
    tally = two_sides(values, played, 0.25)
    terms = np.where(played, 1, -1 / 3) * values
    stakes = np.geomspace(0.9, 0.005, 8) / max(-values.min(), values.max() / 3)
    wealth = np.log(np.prod(1 + np.outer(stakes, terms), axis=1).mean())
    assert 0.85 * wealth < tally.evidence_above(0)[0] <= wealth
    low, high = tally.interval()
    assert low < 0.3 < high
    assert tally.evidence_above(low) == pytest.approx(np.log(40), abs=0.01)
    assert tally.evidence_below(high) == pytest.approx(np.log(40), abs=0.01)


@pytest.mark.parametrize(
    "returns",
    [
        lambda sides, random: random.normal(size=len(sides)) * (1 + 4 * sides),
        lambda sides, random: -random.pareto(1.5, len(sides)),
        lambda sides, random: np.cumsum(random.random(len(sides))),
    ],
    ids=["a noisier candidate", "heavy tails", "a trend"],
)
def test_few_servers_promote_a_candidate_whose_episodes_are_no_better(returns):
    servers = [start(World(returns), seed, by_id=False, canary=0.5) for seed in range(12)]
    for server in servers:
        for _ in range(6):
            server.play_episodes(250)
    assert sum(map(is_promoted, servers)) <= 1


@pytest.mark.parametrize(("gain", "news"), [(1, "as better"), (-1, "as clearly worse")])
def test_a_real_difference_is_found_in_any_units(gain, news):
    def returns(sides, random):
        return 1e6 + 1e-3 * (random.normal(size=len(sides)) + gain * sides)

    server = start(World(returns), rule=False, by_id=False, canary=0.5, auto_promote=True)
    server.play_episodes(400)
    assert told(server, news)


def test_a_rule_has_no_weights_that_a_worse_candidate_could_take_learning_back_to():
    server = start(World(coin(0.9, 0.1)), by_id=False)
    for _ in range(5):
        server.play_episodes(500)
    assert (server.released, server.learner.version) == (-1, 105)
    assert server.status().trial.candidate > 100


def test_decisions_on_which_the_sides_agree_add_no_noise():
    def width(leaning):
        server = start(World(coin(0.5, 0.5), leaning=lambda _: leaning))
        server.decide(2500)
        gain = server.status().trial.gain.gain
        assert gain.low < 0 < gain.high
        return gain.high - gain.low

    assert width(0.04) < width(1.0) / 3


def test_what_the_context_explains_does_not_lengthen_a_trial():
    def features(actions, random):
        sizes[:] = [random.normal(size=(len(actions), 2))]
        return sizes[0]

    def latency(actions, random):
        return 1 * actions - 10 * sizes[0][:, 0] + random.normal(size=len(actions))

    sizes = []  # with the noise of the sizes left in, it would take about 20,000 decisions
    assert start(World(latency, features=features)).decide(9000, until=is_promoted) <= 5000


def test_a_bandits_candidate_follows_the_learner_but_cannot_win_on_earlier_versions_merit():
    server = start(World(BETTER, leaning=lambda version: 0.5 * (version >= 102)))
    assert server.decide(2500, batch=250, until=is_promoted) < 2500  # within the first trial
    assert 102 <= server.released < server.learner.version

    server = start(World(BETTER, leaning=lambda version: 1.0 * (version == 100)), seed=1)
    server.decide(1000, batch=1000)
    server.update()  # before those decisions are settled, a version that only copies the rule
    server.decide(1500)
    assert server.status().trial.gain.gain.low > 0
    assert server.released == -1


def test_the_figures_shown_hold_the_truth():
    server = start(World(BETTER))
    assert server.decide(5000, until=is_promoted) <= 2000
    server.decide(10_000)
    status = server.status()
    assert status.gain.gain.low < 0.2 < status.gain.gain.high < status.gain.gain.low + 0.15
    sides = {side.side: side for side in status.sides}
    shares = {name: side.share for name, side in sides.items()}
    assert shares == pytest.approx({"released": 0.77, "candidate": 0.2, "rule": 0.03})
    for name, truth in (("released", 0.4), ("rule", 0.2)):
        assert sides[name].reward.low - 0.01 < truth < sides[name].reward.high + 0.01
    assert (status.release_counts["promotions"], status.reference) == (1, "rule")
    assert not told(server, "Drift")


def test_a_guardrail_holds_a_promotion_back_until_it_is_shown_to_be_kept():
    server = start(World(BETTER), guardrails={"error": 0.002})  # no error ever happens
    server.decide(4000)
    trial = server.status().trial
    assert server.released == -1
    assert trial.candidate < server.learner.version
    assert "the rise in error" in trial.waits_for
    assert 0 < trial.progress < 0.5
    assert server.decide(30_000, until=is_promoted) < 30_000


def test_a_breach_withdraws_the_candidate_and_shrinks_the_canary_until_versions_are_harmless():
    server = start(World(BETTER, error_rates=(0.02, 0.82)), **GUARDED)
    server.decide(15_000)
    status = server.status()
    assert told(server, "as it breaks a guardrail: error rose")
    assert (server.released, status.guardrails[0].state) == (-1, "breached")
    assert 0.01 < status.canary < 0.04
    assert np.mean(server.errors) < 0.02 + 0.02
    server.world = World(BETTER, error_rates=(0.02, 0.02))
    assert server.decide(100_000, batch=1000, until=is_promoted) < 100_000
    assert server.status().canary == 0.2


@pytest.mark.parametrize("rule", [True, False])
def test_margins_do_not_add_up(rule):
    """Early versions are within the margin, and later ones only within a margin of those."""

    def leaning(version):
        return 0.0 if version == 0 else 0.35 if version <= 104 else 1.0

    world = World(coin(0.1, 0.9), error_rates=(0.0, 0.14), leaning=leaning)
    server = start(world, rule=rule, guardrails={"error": 0.1})
    server.decide(20_000, batch=1000)
    assert 100 <= server.released <= 104
    assert server.status().reference == ("rule" if rule else "first release")
    assert told(server, "breaks a guardrail")


def test_the_rule_takes_over_soon_however_long_the_release_was_better():
    server = start(World(BETTER))
    server.decide(50_000, batch=1000)
    released, server.world = server.released, World(coin(0.2, 0.0))
    assert server.decide(8000, batch=250, until=lambda s: s.released < 0) < 8000
    assert told(server, f"the release, version {released}, has fallen from")
    assert told(server, f"The rule has taken over from version {released}")
    status = server.status()
    assert status.reward_fall.before == pytest.approx(0.4, abs=0.02)
    assert status.reward_fall.now < 0.2
    assert not status.held
    assert server.releases.promote(released).after == server.released == released


def test_the_rule_takes_over_from_a_release_that_has_come_to_break_a_guardrail():
    server = start(World(BETTER), **GUARDED)
    server.decide(10_000, until=is_promoted)
    server.world = World(BETTER, error_rates=(0.0, 0.5))
    server.decide(10_000, until=lambda s: s.released < 0)
    assert told(server, "as its mean error has lately been")


@pytest.mark.parametrize("canary", [0.2, 1])
def test_a_feature_that_leaves_its_range_is_named_once_and_glitches_are_not(canary):
    def glitchy(actions, random):
        features = random.lognormal(size=(len(actions), 2))
        features[::300] = 1e6
        return features

    def shifted(actions, random):
        return glitchy(actions, random) * (1, 30)

    server = start(World(coin(0.3, 0.3), features=glitchy), canary=canary)
    server.decide(3000)
    server.releases.promote(server.learner.version)
    server.decide(5000)
    assert not told(server, "Drift")
    server.world = replace(server.world, features=shifted)
    server.decide(3000)
    (line,) = told(server, "Drift")
    assert ("obs[1] is known" in line, "obs[0]" in line) == (True, False)
    assert [drift.feature for drift in server.status().drift] == ["obs[1]"]
    server.world = replace(server.world, features=glitchy)
    server.decide(3000)
    assert not server.status().drift


def test_a_restart_keeps_the_trial_the_shrunken_canary_and_the_figures():
    world = World(BETTER, error_rates=(0.02, 0.82))
    server = start(world, **GUARDED)
    server.decide(3000)
    server.world = World(BETTER)
    server.decide(3000)
    server.releases.save_evidence(now=True)
    before, folder = server.status(), Path("releases-0")
    assert before.trial.gain.count
    assert before.canary < 0.2

    def restart(**options):
        version = server.learner.version
        return SimulatedServer(folder, world, 0, version, default_reward=0.0, **options)

    after = restart(**GUARDED).status()
    for status in (before, after):
        status.ClearField("promotable")
    assert after == before
    assert not restart().status().trial.gain.count  # without the guardrail, it is another trial
    (folder / "evidence.safetensors").write_bytes(b"damaged")
    assert told(restart(**GUARDED), "The trial and the figures start again")
    (folder / "evidence.safetensors").unlink()
    (folder / "evidence.safetensors").mkdir()
    server.decide(500)
    server.releases.save_evidence(now=True)
    assert told(server, "A restart would set the trial back")
