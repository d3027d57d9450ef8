"""The fused engine against PyTorch's autograd, and both against torch.distributions."""

import os
import platform
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from batches import BOTH, ppo_loss, random_batch
from gymnasium.spaces import Box, Discrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from strategies import any_space
from toys import Drift, saved_arrays, timeless, train

from paceline.acting.sampler import Sampler
from paceline.algorithms.ppo import Algorithm
from paceline.algorithms.reinforce import Reinforce
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import Ending
from paceline.data.seeds import random_states
from paceline.data.spaces import ActionLayout, Inputs, ObservationLayout
from paceline.data.steps import StepTable
from paceline.data.weights import Weights
from paceline.engines import make_engine, make_network
from paceline.engines.interface import Limit, LoadedBatch, split
from paceline.engines.kernels import elementary
from paceline.engines.kernels.layers import Net, forward, input_slopes, pitch_for
from paceline.engines.kernels.network import infer
from paceline.engines.kernels.scheduler import work_through
from paceline.engines.kernels.target import BLOCK_ROWS, TARGET, target_for
from paceline.engines.models import initial_parameters, with_layers
from paceline.engines.normalizer import RunningMoments
from paceline.engines.torch.model import build_model
from paceline.training.options import Options

OPTIONS, RATES = Options(ent_coef=0.1), {ACTOR: 1e-3, CRITIC: 3e-3}
LOSS = ppo_loss(OPTIONS)


def make_spec(features, actions, hidden, activation, state, model, layer_norm=False):
    if layer_norm:  # the variance of a few numbers can be tiny, which magnifies rounding errors
        hidden = [max(width, 9) for width in hidden]
    layouts = ObservationLayout(Box(-9, 9, (features,))), ActionLayout(actions)
    spec = ModelSpec(("agent",), *layouts, model, tuple(hidden), activation, state)
    return with_layers(replace(spec, layer_norm=layer_norm))


def specs_of(*models):
    return st.builds(
        make_spec,
        st.integers(1, 40),
        any_space,
        st.lists(st.integers(1, 75), max_size=3),
        st.sampled_from(["tanh", "relu"]),
        st.sampled_from([0, 5]),
        st.sampled_from(models),
        st.booleans(),
    )


each_model = pytest.mark.parametrize("model", ["mlp", "lstm"])


def sample_actions(spec, engine, parameters, batch):
    """Fill in the batch's actions and their log-probabilities, as an actor would."""
    untouched = RunningMoments(np.zeros(spec.observations.features, bool)).scaling()
    sampler = Sampler(spec, make_network(spec, engine), Weights(0, parameters, untouched))
    table = StepTable(spec, len(batch))
    table.records[:] = batch.steps
    sampler.sample(table, np.ones(len(batch), bool), random_states(0, len(batch)), False)
    batch.steps[:] = table.records
    return batch.column("actions"), batch.column("log_probs")


@contextmanager
def loaded_engines(spec, steps, max_grad_norm=0.5, threads=None, engines=("fused", "torch")):
    """Give each engine the same weights, and a batch whose ratios stray past the clip.

    Yields a LoadedBatch and the Networks of each engine, the log-probabilities of acting, and the
    units in a random order.
    """
    random, layout = np.random.default_rng(steps), spec.actions
    options = {"max_grad_norm": max_grad_norm, "sequence_len": (3, 32, 150)[steps % 3]}
    parameters = initial_parameters(spec, 0)
    parameters += random.normal(0, 0.05, len(parameters)).astype("f")
    lengths = np.diff(np.unique([0, 1, *random.integers(0, steps, 2), steps]))
    batch = random_batch(spec, lengths, random, Ending.TRUNCATED)
    for records in (batch.steps, batch.finals):
        records["rnn_state"] = random.normal(0, 0.5, records["rnn_state"].shape)
    masks = random.random((steps, layout.logits)) < 0.7
    kept = layout.argmax(random.random(masks.shape))[:, : len(layout.branches)].astype(int)
    np.put_along_axis(masks, kept + layout.branches.cumsum() - layout.branches, True, axis=1)
    batch.steps["masks"] = masks
    _, log_probs = sample_actions(spec, "fused", parameters, batch)
    old, advantages, returns = random.normal(0, [[0.3], [1], [1]], (3, steps)).astype("f")
    advantages[::7] *= 5  # large enough to widen their clip
    with ExitStack() as stack:
        batches, networks = [], []
        for name in engines:
            engine = make_engine(spec, Options(engine=name, threads=threads, **options), 0)
            stack.callback(engine.close)
            engine.networks.write("parameters", parameters)
            loaded = engine.load(batch)
            loaded.set_targets(
                old_log_probs=log_probs + old, advantages=advantages, returns=returns
            )
            batches.append(loaded)
            networks.append(engine.networks)
        yield batches, networks, log_probs, random.permutation(len(loaded.lengths))


def assert_close(ours, reference, tolerance=2e-5):
    if isinstance(ours, dict):
        assert list(ours) == list(reference)
        ours, reference = (np.hstack(list(own.values())) for own in (ours, reference))
    assert np.shape(ours) == np.shape(reference)
    assert np.allclose(ours, reference, rtol=0, atol=tolerance * max(1, np.abs(reference).max()))


@each_model
@given(st.data(), st.integers(1, 320), st.sampled_from([Algorithm, Reinforce]))
def test_losses_and_gradients_agree(model, data, steps, algorithm):
    spec = data.draw(specs_of(model))
    algorithm = Algorithm if spec.rnn_size else algorithm  # which saves a compilation
    options = OPTIONS.model_copy(update={"kl_coef": data.draw(st.sampled_from([0.0, 0.7]))})
    with loaded_engines(spec, steps) as ((fused, reference), _, acted_log_probs, units):
        ours, theirs = fused.predict(LOSS), reference.predict(LOSS)
        for network in BOTH:
            assert_close(ours[network], theirs[network])
        # Only a sequence's first step starts from the state that it was acted with.
        firsts = 1 if spec.rnn_size else steps
        assert_close(ours[ACTOR][:firsts], acted_log_probs[:firsts])
        units = units[: max(1, len(units) - 1)]
        for networks in (BOTH, (ACTOR,), (CRITIC,)):
            loss = ppo_loss(options, algorithm, networks)
            assert_close(fused.measure(loss, units), reference.measure(loss, units))
            ours, theirs = fused.gradient(loss, units), reference.gradient(loss, units)
            if ACTOR not in networks:  # shared layers are the actor's, so no step follows theirs
                theirs[0][spec.layers.actor] = 0
            for own, its_reference in zip(ours, theirs, strict=True):
                assert_close(own, its_reference.numpy())


@numba.njit
def slopes_at_inputs(net, inputs, slopes):
    rows, pitch = len(inputs), pitch_for(len(inputs))
    outputs = forward(net, inputs, np.arange(rows), pitch)
    net.deltas[0, :rows] = slopes
    found, result = input_slopes(net, outputs, pitch), np.empty_like(inputs)
    for row, column in np.ndindex(inputs.shape):
        result[row, column] = found[column * pitch + row]
    return result


@given(specs_of("mlp"), st.integers(1, BLOCK_ROWS))
def test_gradients_of_the_inputs_agree(spec, steps):
    random, critic = np.random.default_rng(steps), spec.layers.network(CRITIC)
    parameters = initial_parameters(spec, 0)
    parameters += random.normal(0, 0.05, len(parameters))
    inputs, slopes = (random.normal(size=(steps, n)).astype("f") for n in (critic.widths[0], 1))
    ours = slopes_at_inputs(Net.over(parameters, critic), inputs, slopes[:, 0])

    model, leaf = build_model(spec, 0), torch.tensor(inputs, requires_grad=True)
    model.load_flat(parameters)
    model.module.critic(leaf).backward(torch.tensor(slopes))
    assert_close(ours, leaf.grad.numpy())


@each_model
@given(st.data(), st.integers(3, 320), st.integers(1, 3), st.sampled_from([0.05, None]))
def test_optimiser_steps_agree(model, data, steps, minibatches, max_grad_norm):
    with loaded_engines(data.draw(specs_of(model)), steps, max_grad_norm) as parts:
        batches, both_networks, _, units = parts
        minibatches, start = min(minibatches, len(units)), both_networks[0].state()
        assert_close(*(loaded.epoch(LOSS, units, minibatches, RATES) for loaded in batches), 1e-3)
        fused, reference = (networks.state() for networks in both_networks)
        assert np.abs(fused["parameters"] - start["parameters"]).max() > 1e-4
        for name in fused:
            assert_close(fused[name], reference[name])

        # An epoch is no more than the two separate calls, on each minibatch in turn.
        for loaded, networks in zip(batches, both_networks, strict=True):
            expected = networks.read("parameters")
            networks.restore(start)
            for part in split(units, minibatches):
                networks.step(loaded.gradient(LOSS, part)[0], RATES)
            assert_close(networks.read("parameters"), expected, 1e-7)


@each_model
@given(st.data(), st.integers(1, 120))
def test_acting_agrees_and_no_row_depends_on_its_neighbours(model, data, rows):
    spec = data.draw(specs_of(model))
    parameters = initial_parameters(spec, 0)
    parameters += np.random.default_rng(3).normal(0, 0.05, len(parameters)).astype("f")
    inputs = spec.new_inputs(rows)
    for part in (inputs.features, inputs.rnn_state):
        part[:] = np.random.default_rng(rows).normal(size=part.shape)
    ours, theirs = (make_network(spec, engine) for engine in ("fused", "torch"))
    ours.load(parameters), theirs.load(parameters)
    outputs = ours.forward(inputs)[0]
    assert_close(np.hstack(ours.forward(inputs)[::2]), np.hstack(theirs.forward(inputs)[::2]))
    if not spec.state_size:
        assert_close(ours.value(inputs), theirs.value(inputs))
    assert (ours.forward(Inputs._make(part[-1:] for part in inputs))[0] == outputs[-1]).all()


@each_model
@given(st.data(), st.integers(1, 2500), st.integers(1, 3), st.sampled_from([2, 3, 5, 8]))
def test_threads_never_change_a_bit(model, data, steps, minibatches, threads):
    spec, outcomes = data.draw(specs_of(model)), []
    for count in (1, threads):
        with loaded_engines(spec, steps, threads=count, engines=["fused"]) as parts:
            (fused,), (networks,), _, units = parts
            metrics = [
                fused.epoch(LOSS, units, min(minibatches, len(units)), rates)
                for rates in (RATES, {ACTOR: 1e-3}, {CRITIC: 1e-3})
            ]
            arrays = [*networks.state().values(), *fused.predict(LOSS).values()]
            outcomes.append((repr(metrics), [array.tobytes() for array in arrays]))
    assert outcomes[0] == outcomes[1]


@each_model
def test_a_run_has_as_many_threads_as_it_asks_for_and_the_same_weights_with_any(model):
    def train_and_count(threads):
        def count(row):
            names = [thread.name for thread in set(threading.enumerate()) - earlier]
            counts.add(1 + sum(name.startswith("paceline-learner") for name in names))

        counts, earlier = set(), set(threading.enumerate())
        sizes = {"rollout_len": 256, "steps": 3072, "minibatch_size": 512, "epochs": 2}
        run = train(Drift, engine="fused", model=model, threads=threads, callback=count, **sizes)
        assert counts == {threads}
        assert set(threading.enumerate()) <= earlier
        return saved_arrays(run), timeless(run)

    assert train_and_count(1) == train_and_count(2) == train_and_count(5)


@each_model
@pytest.mark.parametrize("threads", [1, 3])
def test_a_limit_stops_the_actor_as_it_would_between_calls(model, threads):
    spec, rates = make_spec(3, Box(0, 1), (8,), "tanh", 0, model), {ACTOR: 0.02, CRITIC: 0.02}
    with loaded_engines(spec, 400, threads=threads, engines=["fused"] * 3) as parts:
        (trial, at_once, one_by_one), (_, ours, theirs), _, units = parts
        kls = [trial.epoch(LOSS, units, 2, rates)["KL"] for _ in range(6)]
        last = 1 + int(np.argmax(kls[1:5]))
        assert kls[last] > max(kls[:last])
        limit = Limit("KL", (kls[last] + max(kls[:last])) / 2)
        orders = np.tile(units, (6, 1))
        epochs = at_once.epochs(LOSS, orders, 2, rates, limit)
        expected = LoadedBatch.epochs(one_by_one, LOSS, orders, 2, rates, limit)
    assert epochs.stopped[ACTOR] == expected.stopped[ACTOR] == last + 1
    assert epochs.grad_norm == pytest.approx(expected.grad_norm)
    actor = spec.layers.actor
    assert (ours.read("parameters")[actor] == theirs.read("parameters")[actor]).all()
    assert list(ours.read("adam_steps")) == [2 * epochs.stopped.get(name, 6) for name in BOTH]


def test_every_shape_shares_one_compilation_for_each_loss():
    compilations = set()
    for hidden in ((), (5,), (70, 3, 9)):
        spec = make_spec(1, Box(0, 1), hidden, "tanh", 0, "mlp")
        with loaded_engines(spec, 9, engines=["fused"]) as ((fused,), *_):
            fused.predict(LOSS)
            fused.epoch(LOSS, np.arange(9), 2, RATES)
            fused.measure(LOSS, np.arange(9))
        compilations.add((len(work_through.signatures), len(infer.signatures)))
    assert len(compilations) == 1


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_samples_log_probabilities_and_entropy_are_those_of_torch_distributions(engine):
    actions = ActionLayout(Tuple([Discrete(4), Box(-1, 1, (1,))]))
    spec, rows = make_spec(1, actions.space, (), "tanh", 0, "mlp"), 20_000
    with closing(make_engine(spec, Options(engine=engine), 0)) as learner:
        state = learner.networks.state()
        state["parameters"][5:11] = [0.0, 5.0, 1.0, 2.0, 0.3, -1.0]  # the biases, then log std
        learner.networks.restore(state)
        batch = random_batch(spec, [rows], np.random.default_rng(0))
        batch.steps["features"], batch.steps["masks"] = 0, [True, False, True, True]
        taken, log_probs = sample_actions(spec, engine, state["parameters"], batch)
        loaded = learner.load(batch)
        loaded.set_targets(old_log_probs=log_probs, advantages=log_probs, returns=log_probs)
        entropy = loaded.measure(LOSS, np.arange(50))["Entropy"]

    choice = torch.distributions.Categorical(logits=torch.tensor([0, -torch.inf, 1, 2]))
    control = torch.distributions.Normal(0.3, np.exp(-1.0).item())
    choices, controls = torch.tensor(taken).T
    assert_close(log_probs, (choice.log_prob(choices) + control.log_prob(controls)).numpy())
    assert entropy == pytest.approx(float(choice.entropy() + control.entropy()), abs=1e-5)
    assert np.bincount(choices.int()) / rows == pytest.approx(choice.probs.numpy(), abs=0.01)
    assert (taken[:, 1].mean(), taken[:, 1].std()) == pytest.approx((0.3, np.exp(-1)), abs=0.01)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("tanh", np.linspace(-12, 12, 9999)),
        ("exp", np.linspace(-30, 30, 9999)),
        ("log", np.geomspace(1e-9, 1e9, 9999)),
    ],
)
def test_elementary_functions_are_accurate_to_float32(name, inputs):
    tanh = elementary._elementary(elementary.emit_tanh)
    function, inputs = getattr(elementary, name, tanh), inputs.astype(np.float32)
    compiled = numba.njit(lambda x: function(x))
    expected = getattr(np, name)(inputs.astype(float))
    assert [compiled(x) for x in inputs] == pytest.approx(expected, rel=2e-6, abs=1e-7)


def test_tiles_follow_the_instruction_set():
    assert target_for("+avx2,+avx512f,+fma").name == "avx512"
    assert target_for("+avx2,-avx512f").name == "avx2"
    assert target_for("+fp-armv8,+neon").name == "neon"
    assert target_for("").name == "generic"
    assert TARGET.name == os.environ.get("EXPECTED_TILES", TARGET.name)


@pytest.mark.parametrize(
    ("tiles", "settings"),
    [
        ("avx2", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}),
        pytest.param("generic", {"NUMBA_CPU_NAME": "generic"}, marks=pytest.mark.slow),
        ("avx512", {"PACELINE_TILES": "avx512"}),
        pytest.param("neon", {"PACELINE_TILES": "neon"}, marks=pytest.mark.slow),
    ],
)
def test_other_processors(tiles, settings):
    if tiles == "avx2" and (platform.machine() != "x86_64" or TARGET.name == "generic"):
        pytest.skip("this processor cannot run AVX2")
    if tiles == TARGET.name:
        pytest.skip("all other tests use these tiles")
    # Each loss takes long to compile, and those of the other tests add no use of the tiles.
    tests = [
        "test_optimiser_steps_agree[mlp]",
        "test_gradients_of_the_inputs_agree",
        "test_acting_agrees_and_no_row_depends_on_its_neighbours[mlp]",
        "test_tiles_follow_the_instruction_set",
    ]
    if tiles in ("avx2", "avx512"):  # the LSTM's depend on the tiles through their width alone
        tests.append("test_optimiser_steps_agree[lstm]")
    words = [sys.executable, "-m", "pytest", "-q", *(f"{__file__}::{test}" for test in tests)]
    environment = os.environ | settings | {"EXPECTED_TILES": tiles}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    # A skipped test would leave the status at 0.
    assert re.search(rf"\b{len(tests)} passed", result.stdout)
