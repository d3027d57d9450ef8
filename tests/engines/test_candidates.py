"""The candidates model: the fused engine against PyTorch and ONNX, and what must not affect it."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from batches import BOTH, ppo_loss, random_batch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline.acting.export import export_onnx
from paceline.acting.policy_file import PolicyState
from paceline.algorithms.dqn import DqnLoss
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import DEFAULT_DISTRIBUTION, EPSILON_GREEDY, Critics
from paceline.data.replay_buffer import ReplayBuffer
from paceline.data.sample_batch import Ending
from paceline.data.seeds import random_states
from paceline.data.steps import StepTable
from paceline.data.weights import Scaling, Weights
from paceline.engines import make_engine, make_network
from paceline.engines.models import initial_parameters, make_spec, with_layers
from paceline.engines.normalizer import Normalizer
from paceline.engines.onnx.network import open_graph
from paceline.engines.onnx.runtime import OnnxNetwork, open_session
from paceline.errors import OptionError
from paceline.training.options import Options

RATES, LOSS = {ACTOR: 1e-3, CRITIC: 3e-3}, ppo_loss(Options(ent_coef=0.1))


def spec_of(rows=7, context=2, width=3, state=0, distribution=DEFAULT_DISTRIBUTION, **options):
    if options.get("layer_norm"):  # the variance of a few numbers magnifies rounding errors
        options["hidden"] = [max(size, 9) for size in options["hidden"]]
    parts = {"user": Box(-9, 9, (context,))} if context else {}
    space = Dict(parts | {"candidates": Sequence(Box(-9, 9, (width,)), stack=True)})
    chosen = Options(model="candidates", **options)
    spec = make_spec(("agent",), space, Discrete(rows), chosen, state, distribution, Critics())
    return with_layers(spec)


def specs(distributions=(DEFAULT_DISTRIBUTION,), states=(0,)):
    return st.builds(
        spec_of,
        st.sampled_from([1, 2, 9, 40, 230]),
        st.integers(0, 20),
        st.integers(1, 20),
        st.sampled_from(states),
        st.sampled_from(distributions),
        hidden=st.lists(st.integers(1, 50), max_size=3),
        activation=st.sampled_from(["tanh", "relu"]),
        layer_norm=st.booleans(),
    )


def trained_parameters(spec):
    """Weights under which the summary matters, as it does not at first."""
    noise = np.random.default_rng(1).normal(0, 0.1, spec.layers.size)
    return initial_parameters(spec, 0) + noise.astype("f")


def ragged_batch(spec, steps, seed=0):
    """Steps with any number of legal rows and NaN in the others. The first final has no rows."""
    random = np.random.default_rng(seed)
    lengths = np.diff(np.unique([0, 1, *random.integers(0, steps, 3), steps]))
    batch = random_batch(spec, lengths, random, Ending.TRUNCATED)
    for records in (batch.steps, batch.finals):
        draws = random.random(records["masks"].shape)
        records["actions"] = draws.argmin(axis=1, keepdims=True)
        shares = np.maximum(random.random((len(draws), 1)), draws.min(axis=1, keepdims=True))
        records["masks"] = draws <= shares
    batch.finals["masks"][0] = False
    for records in (batch.steps, batch.finals):
        spec.candidate_rows.of(records["features"])[~records["masks"]] = np.nan
    batch.steps["rewards"] = random.normal(size=steps)
    return batch


def padded_to(spec, batch, rows):
    """The same steps, with their rows spread over more slots in the same order."""
    wide = spec.with_rows(rows)
    copy = random_batch(wide, batch.heads["lengths"], np.random.default_rng(0), Ending.TRUNCATED)
    slots = np.linspace(0, rows - 1, spec.actions.logits).astype(int)
    for old, new in ((batch.steps, copy.steps), (batch.finals, copy.finals)):
        context = spec.candidate_rows.context
        new["features"][:, :context], new["masks"] = old["features"][:, :context], False
        wide.candidate_rows.of(new["features"])[:, slots] = spec.candidate_rows.of(old["features"])
        new["masks"][:, slots], new["actions"] = old["masks"], slots[old["actions"].astype(int)]
        new["states"] = old["states"]
    return wide, copy


@contextmanager
def engines_for(spec, batch, *names, threads=None):
    with ExitStack() as stack:
        engines = [make_engine(spec, Options(engine=name, threads=threads), 0) for name in names]
        for engine in engines:
            stack.callback(engine.close)
            engine.networks.write("parameters", trained_parameters(spec))
            engine.update_normalizer(batch)
        yield engines


def load(engine, batch):
    loaded = engine.load(batch)
    moves, advantages, returns = np.random.default_rng(2).normal(size=(3, len(batch))).astype("f")
    old_log_probs = loaded.predict(LOSS)[ACTOR] + 0.3 * moves
    loaded.set_targets(old_log_probs=old_log_probs, advantages=advantages, returns=returns)
    return loaded


def assert_close(ours, reference, tolerance=3e-5):
    ours, reference = np.asarray(ours), np.asarray(reference)
    assert ours.shape == reference.shape
    assert np.abs(ours - reference).max() <= tolerance * max(1, np.abs(reference).max())


@settings(max_examples=25)
@given(specs(states=(0, 4)), st.integers(1, 150))
def test_ppo_gradients_agree_with_pytorch(spec, steps):
    batch, units = ragged_batch(spec, steps), np.random.default_rng(0).permutation(steps)
    with engines_for(spec, batch, "fused", "torch") as engines:
        fused, reference = (load(engine, batch) for engine in engines)
        for name in BOTH:
            assert_close(fused.predict(LOSS)[name], reference.predict(LOSS)[name])
        for networks in (BOTH, (ACTOR,), (CRITIC,)):
            loss = ppo_loss(LOSS.options, networks=networks)
            pairs = zip(fused.gradient(loss, units), reference.gradient(loss, units), strict=True)
            for ours, theirs in pairs:
                assert_close(ours, theirs)


@settings(max_examples=25)
@given(specs([EPSILON_GREEDY]), st.integers(1, 150), st.sampled_from([0.0, 2.0]))
def test_dqn_gradients_agree_with_pytorch(spec, size, caution):
    batch, buffer = ragged_batch(spec, 12), ReplayBuffer(spec, 100)
    buffer.add(batch)
    draws = buffer.draw(size, 2, 0.9, np.random.default_rng(0))
    loss = DqnLoss(spec.actions.branches, buffer.records["actions"][draws.slots], caution, 0.5)
    outcomes = []
    with engines_for(spec, batch, "fused", "torch") as engines:
        for engine in engines:
            engine.networks.add_targets()
            engine.networks.write("targets", 0.9 * trained_parameters(spec))
            metrics = engine.replay(loss, buffer, draws, 1, {ACTOR: 0.0})
            outcomes.append([list(metrics.values()), 10 * engine.networks.read("first_moments")])
    for ours, theirs in zip(*outcomes, strict=True):
        assert_close(ours, theirs)


@settings(max_examples=25)
@given(specs(states=(0, 4)), st.integers(1, 400), st.sampled_from([2, 5]))
def test_neither_padding_nor_threads_change_a_bit_of_training(spec, steps, threads):
    def train(spec, batch, threads):
        with engines_for(spec, batch, "fused", threads=threads) as (engine,):
            loaded = load(engine, batch)
            metrics = loaded.epoch(LOSS, np.arange(steps), min(2, steps), RATES)
            arrays = [engine.networks.read("parameters"), *loaded.predict(LOSS).values()]
        assert all(np.isfinite(array).all() for array in arrays)
        return metrics, [array.tobytes() for array in arrays]

    batch = ragged_batch(spec, steps)
    assert train(spec, batch, 1) == train(*padded_to(spec, batch, 300), threads)


@settings(max_examples=25)
@given(specs([DEFAULT_DISTRIBUTION, EPSILON_GREEDY]), st.integers(1, 120))
def test_all_engines_give_the_same_scores_whatever_the_order_of_the_rows(spec, steps):
    inputs = ragged_batch(spec, steps).inputs()
    onnx = OnnxNetwork(open_session(open_graph(spec).SerializeToString()))
    fused, reference = make_network(spec, "fused"), make_network(spec, "torch")
    for network in (fused, reference, onnx):
        network.load(trained_parameters(spec))
    scores, values = fused.forward(inputs)[0], fused.value(inputs)
    assert_close(values, reference.value(inputs))
    for network in (reference, onnx):
        assert_close(scores[inputs.masks], network.forward(inputs)[0][inputs.masks])

    order = np.random.default_rng(0).permutation(spec.actions.logits)
    rows = spec.candidate_rows.of(inputs.features)
    rows[:], inputs.masks[:] = rows[:, order], inputs.masks[:, order]
    assert (fused.forward(inputs)[0] == scores[:, order]).all()
    assert (fused.value(inputs) == values).all()


@pytest.mark.parametrize("distribution", [DEFAULT_DISTRIBUTION, EPSILON_GREEDY])
def test_a_score_depends_on_the_other_rows_but_a_choice_not_on_their_number(distribution):
    spec = spec_of(rows=6, context=0, width=1, distribution=distribution)
    network = make_network(spec, "fused")
    network.load(trained_parameters(spec))
    inputs = spec.new_inputs(3)
    inputs.features[:] = [[0, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 1], [0, 1, 3, 0, 0, 0]]
    inputs.masks[:] = np.arange(6) < np.array([[2], [6], [3]])
    scores, values = network.forward(inputs)[0], network.value(inputs)
    pair, tripled, with_third = scores[:, 0] - scores[:, 1]
    assert tripled == pytest.approx(pair, abs=1e-5)
    assert abs(with_third - pair) > 1e-3
    assert abs(values[0] - values[1]) > 1e-3


def test_rows_share_statistics_that_absent_rows_take_no_part_in():
    spec = spec_of()
    batch, normalizer = ragged_batch(spec, 500), Normalizer(spec, enabled=True)
    normalizer.merge(normalizer.measure(batch))
    features = batch.steps["features"]
    context, rows = features[:, :2], spec.candidate_rows.of(features)[batch.steps["masks"]]
    shift, scale, _ = normalizer.moments["features"].scaling()
    assert shift == pytest.approx([*context.mean(axis=0), *rows.mean(axis=0)], abs=1e-6)
    assert 1 / scale == pytest.approx([*context.std(axis=0), *rows.std(axis=0)], rel=1e-5)


@pytest.mark.parametrize("context", [0, 2])
def test_onnx_chooses_as_the_policy_does_among_any_rows_even_if_they_tie(tmp_path, context):
    spec, random = spec_of(context=context), np.random.default_rng(0)
    # Under so low a limit, rows that differ are clipped to a few that are the same.
    scaling = Scaling(*np.full((spec.scaled_features, 3), [0.1, 2, 0.01], np.float32).T)
    policy = PolicyState(spec, Weights(0, trained_parameters(spec), scaling), masked=False)
    export_onnx(policy, tmp_path / "policy.onnx")
    session = open_session((tmp_path / "policy.onnx").read_bytes())
    for count in (1, 7, 150):
        wide = spec.with_rows(count)
        sampler, table = replace(policy, spec=wide).make_sampler(), StepTable(wide, 30)
        user, rows = random.normal(size=(30, context)), random.normal(size=(30, count, 3))
        masks, chosen = np.tile(np.arange(count) % 3 == 0, (30, 1)), []
        table.inputs.features[:, :context] = user
        for order in (np.arange(count), random.permutation(count)):
            wide.candidate_rows.of(table.inputs.features)[:] = rows[:, order]
            table.masks[:] = masks[:, order]
            sampler.sample(table, np.ones(30, bool), random_states(0, 30), True)
            chosen.append(order[table.actions[:, 0].astype(int)].tolist())
        rows[~masks] = np.nan
        feed = {"obs.candidates": rows.astype("f"), "mask": masks}
        if context:
            feed["obs.user"] = user.astype("f")
        assert chosen[0] == chosen[1] == session.run(["action"], feed)[0].tolist()


class OddOneOut(gymnasium.Env):
    """Pays for the row that differs from the others. No row's own value gives that away."""

    observation_space = Dict(candidates=Sequence(Box(-9, 9, (1,)), stack=True))
    action_space = Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count, usual = self.np_random.integers(3, 6), self.np_random.choice([-1, 1])
        self.rows, self.odd = np.full((count, 1), usual, np.float32), self.np_random.integers(count)
        self.rows[self.odd] = -usual
        return {"candidates": self.rows}, {}

    def step(self, action):
        return {"candidates": self.rows[:0]}, float(action == self.odd), True, False, {}


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 20_000), ("dqn", 3000)])
def test_a_worth_that_depends_on_the_other_rows_is_learned(algo, steps):
    policy = paceline.train(OddOneOut, algo=algo, steps=steps, quiet=True).policy
    # A policy that scores each row alone is right in about half of the episodes.
    assert paceline.evaluate(policy, OddOneOut, 100).mean_return > 0.9


def test_a_run_whose_rows_cannot_fit_in_memory_is_refused():
    class Crowded(OddOneOut):
        action_space = Discrete(1_000_000)

    with pytest.raises(OptionError, match="Lower hidden, or the action space's number"):
        paceline.train(Crowded, hidden=[4096], num_envs=1, rollout_len=2)
