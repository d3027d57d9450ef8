"""Images, memory, and users' own models."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from own_models import Own, WithStatistics
from torch import nn
from toys import TOYS, Bandit, Drift, Recall, Spot, Toy, column, saved_arrays, train

import paceline
from paceline.cli import main
from paceline.data.sample_batch import SampleBatch


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((8, 9, 3), (3, 8, 9)),
        ((3, 8, 9), (3, 8, 9)),
        ((14, 14), (1, 14, 14)),
        ((2, 6, 7, 3), (6, 6, 7)),
        ((40, 36, 1), (1, 40, 36)),
    ],
)
def test_a_cnns_images_stay_bytes_and_are_learned_from(shape, image):
    run = train(lambda: Spot(shape), model="cnn", steps=640, hidden=32, lr=3e-3)
    spec = run.policy._file.policies["agent"].spec
    assert spec.step_type["pixels"] == np.dtype((np.uint8, (np.prod(shape),)))
    assert paceline.evaluate(run.policy, lambda: Spot(shape), 20).mean_return == 1

    told = []
    train(lambda: Spot(shape), model=lambda shape: told.append(shape.images) or Own(shape), steps=1)
    assert told[0] == [image]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_model_gets_each_image_channels_first_and_between_0_and_1(channels_last):
    picture = np.random.default_rng(0).integers(256, size=(3, 6, 7), dtype=np.uint8)
    shown, seen = picture.transpose(1, 2, 0) if channels_last else picture, []

    class Watching(nn.Module):
        def forward(self, features, images):
            seen.append(images[0])
            return features

    def model(shape):
        module = Own(shape._replace(images=[]))
        module.encoder = Watching()
        return module

    space = Dict(camera=Box(0, 255, shown.shape, np.uint8), speed=Box(0, 1, (2,)))
    policy = train(
        lambda: Bandit(Discrete(2), observation_space=space), model=model, steps=1
    ).policy
    policy.act({"camera": shown, "speed": [0, 0]})
    assert seen[-1][0].numpy() == pytest.approx(picture / 255)


def test_sequences_never_cross_an_ending():
    batch = SampleBatch.of_episodes(np.zeros(9), np.array([0, 5, 6]))
    assert list(batch.sequence_starts(2)) == [0, 2, 4, 5, 6, 8]


def test_memory_solves_a_masked_task_that_the_mlp_cannot():
    settings = {"steps": 12_000, "num_envs": 16, "hidden": 32, "lr": 3e-3, "epochs": 4}
    with_memory, without = (train(Recall, model=m, **settings).policy for m in ("lstm", "mlp"))
    assert paceline.evaluate(with_memory, Recall).mean_return == 1
    assert paceline.evaluate(without, Recall).mean_return < 0.7

    env = Recall()
    for seed in range(8):
        (observation, info), over = env.reset(seed=seed), False
        with_memory.reset()
        while not over:
            action = with_memory.act(observation, mask=info["action_mask"])
            observation, reward, over, _, info = env.step(action)
        assert reward == 1


def test_the_learner_recalls_what_the_actor_did_across_rollouts_and_resets():
    class Watch(paceline.Algorithm):
        def metrics(self, steps, options):
            firsts = steps.values[steps.features[:, 0] == 0]
            finals = steps.next_values[steps.features[:, 0] == 4]
            return {"spread": np.ptp(firsts), "last": finals.mean()}

    frozen = {"lr": 0, "normalize_obs": False, "normalize_returns": False, "sequence_len": 3}
    run = train(lambda: Toy(5, truncates=True), model="lstm", algo=Watch, rollout_len=7, **frozen)
    assert max(column(run, "KL")) < 1e-10
    # Every episode is alike, so its values are too, unless memory leaks from the one before.
    assert max(column(run, "spread")) < 1e-6
    assert np.ptp(column(run, "last")) < 1e-6


def test_an_own_model_trains_in_actors_and_must_be_named_again_to_load():
    run = train(Drift, model=WithStatistics, actors=1, lr=0.01)
    assert saved_arrays(run) == saved_arrays(train(Drift, model=WithStatistics, lr=0.01))
    with pytest.raises(paceline.PacelineError, match="Name the model again"):
        paceline.load(run.path)
    with pytest.raises(paceline.PacelineError, match="the model that they were trained with"):
        paceline.load(run.path, model=Own)
    loaded = paceline.load(run.path, model="own_models:WithStatistics")
    assert loaded.act([99, 1])["push"] == run.policy.act([99, 1])["push"]
    assert loaded._samplers["agent"].network.model.module.actor[1].running_mean.all()

    with pytest.raises(paceline.PacelineError, match=r"Pass again: model=\.\.\."):
        paceline.resume(run.path, env=Drift, steps=320)
    assert (
        len(paceline.resume(run.path, env=Drift, model=WithStatistics, steps=320, actors=0).history)
        == 5
    )


def test_a_policy_file_never_names_code_but_the_runs_config_may(capsys):
    run = train(f"{TOYS}:Toy", model="own_models:Own")
    assert b"own_models" not in (run.path / "policy.safetensors").read_bytes()
    with pytest.raises(paceline.PacelineError, match="Name the model again"):
        paceline.load(run.path)
    assert main(["eval", str(run.path), "--episodes", "1"]) == 0
    assert "Mean return 5.00" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(1, 1), "not an instance"),
        (lambda shape: nn.Linear(1, 1), "submodules `actor` and `critic`"),
        (lambda shape: Own(shape._replace(outputs=5)), r"must give \[3, 2\]"),
    ],
)
def test_a_model_that_breaks_the_contract_is_explained(model, message):
    with pytest.raises(paceline.PacelineError, match=message):
        train(Toy, model=model)
